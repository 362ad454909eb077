"""The rows that every floor above reads: runs, threads, graph schemas and the audit log."""
