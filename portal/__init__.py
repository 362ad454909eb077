"""The Django project and every way in to `consistency`: API, admin, worker and commands."""
