"""Stored state of older versions: backfills and the quarantine."""
