"""Where a thread's state is kept: the checkpoint tables, archives and the object format."""
