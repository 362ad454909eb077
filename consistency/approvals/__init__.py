"""Approvals: the questions that pause a thread, who may decide them, and the decisions."""
