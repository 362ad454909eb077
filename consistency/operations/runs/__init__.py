"""Accepting, forking, cancelling, retrying, taking over and deleting runs."""
