"""The verbs of `interlock state`. Each returns a `Report`."""
