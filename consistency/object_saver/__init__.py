"""`ObjectStoreSaver`, a checkpointer for apps that run LangGraph without an Interlock server."""
