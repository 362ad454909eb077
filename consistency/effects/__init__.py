"""Effects: declaring calls to the outside world, and the ledger that prevents repeats."""
