"""`interlock import`: where threads come from, and bringing them in."""
