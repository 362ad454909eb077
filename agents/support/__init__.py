"""A stock LangChain agent that emails guests, once an operator has approved."""
