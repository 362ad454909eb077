"""The ledger of what graphs have done to the outside world."""
