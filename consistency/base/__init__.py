"""The bottom floor: connections, values, locks and LangGraph's internals."""
