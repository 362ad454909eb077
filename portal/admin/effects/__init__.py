"""The effect ledger, and settling an unknown outcome."""
