"""The servers and processes that `interlock up` runs. Only `showcase` needs Django."""
