"""Upkeep that any worker may do. `portal.worker.chores` lists it all."""
