"""Comparing stored threads with the deployed graph (drift), and migrating them to fit it."""
