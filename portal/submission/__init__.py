"""From a request, an admin's form or a cron to an accepted run."""
