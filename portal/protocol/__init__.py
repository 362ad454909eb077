"""The JSON of the LangGraph server protocol, which the API, crons and webhooks share."""
