"""Pending actions, deciding them, and the rules that govern them."""
