"""Questions that pause a thread, and the decisions that answer them."""
