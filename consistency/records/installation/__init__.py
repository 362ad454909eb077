"""Which database this is, and whether it is a restored copy."""
