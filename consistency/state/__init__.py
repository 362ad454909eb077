"""A thread's state as LangGraph sees it: reading it with a graph, and storing a fork point."""
