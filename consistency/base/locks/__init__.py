"""One writer per thread: a Redis lock for order, a Postgres fence for safety."""
