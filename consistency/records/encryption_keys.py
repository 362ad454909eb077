from django.db import models


class KeyInUse(models.Model):
    """A key that some stored data may need. No process starts without it."""

    id = models.TextField(primary_key=True)
