"""The deployed graphs."""
