"""The local stack behind `interlock up`. Nothing here needs Django."""
