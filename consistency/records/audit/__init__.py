"""An append-only, hash-chained record of decisions and of what operators did."""
