"""The HTTP API: the web server, the key check and the routes of the LangGraph server protocol."""
