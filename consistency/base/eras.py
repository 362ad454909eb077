"""An era is a stretch of time in which Postgres has lost no commit.

Its id is in an unlogged table. Postgres keeps such a table over a clean restart, and empties it
after a crash, on a standby and in a physical backup. The SQL function `consistency_era()` returns
the id, and first begins a new era if there is none. That moves every sequence far ahead, since
workers, Redis and open pages may still hold ids that were given out and lost.

The function also returns the installation's `name` and `held_since`. See the migration `eras`.
"""

ERA = "(SELECT era FROM consistency_era())"
HELD_SINCE = "(SELECT held_since FROM consistency_era())"
# An SQL condition for work that reaches the outside world. It is false in a restored database.
MAY_ACT = f"{HELD_SINCE} IS NULL"


def is_current_era(era: str) -> str:
    """A condition that the SQL expression `era` names the current era. Null matches any era."""
    return f"{ERA} = coalesce({era}, {ERA})"
