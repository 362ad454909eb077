"""Approved actions, followed until the effects that carry them out are done."""
