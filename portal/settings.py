"""Django settings, read from `INTERLOCK_*`, `DATABASE_URL` and `REDIS_URL`."""

SECRET_KEY = "unset"
INSTALLED_APPS = ["portal"]
