"""What a process checks and records before it uses the servers."""
