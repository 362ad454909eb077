"""The LangGraph server protocol."""
