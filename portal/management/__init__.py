"""The `interlock` commands, and the code that only commands use."""
