"""The tables that every floor above uses: runs, threads, graph schemas and the audit log."""
