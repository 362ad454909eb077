"""Pages that list threads, show one, and edit, fork or continue it."""
