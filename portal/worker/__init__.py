"""The worker process: it claims and executes runs, sends heartbeats, and is woken by Celery."""
