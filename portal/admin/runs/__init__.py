"""Runs, their failures, and the crons that start them."""
