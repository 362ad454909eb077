"""Moving threads out of Postgres and into it: archives, exports and imports."""
