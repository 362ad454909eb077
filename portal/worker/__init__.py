"""The Celery worker, and the process around its runs."""
