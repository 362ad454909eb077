"""Reads a `langgraph.json` and loads the graphs that it names."""
