"""What a caller can do. An API route, an admin action and a command call the same function here."""
