"""A pretend hotel and payment provider for the bundled agents."""
