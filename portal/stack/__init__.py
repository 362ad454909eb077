"""The local stack behind `interlock up`. Only `showcase` needs Django."""
