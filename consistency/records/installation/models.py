from django.db import models


class Installation(models.Model):
    """One row, which the SQL function `consistency_check_in` makes and keeps up to date."""

    id = models.SmallIntegerField(primary_key=True)
    # Part of every idempotency key. A dump keeps it, so a restored database sends the same keys.
    name = models.UUIDField()
    # Which database the row was last seen in. A failover keeps all three ids; a restore changes
    # one.
    system_id = models.BigIntegerField()
    database_oid = models.BigIntegerField()
    table_oid = models.BigIntegerField()
    # The row's own `xmin`. `pg_upgrade` keeps that, and gives the server a new `system_id`.
    written_by = models.TextField()
    # Set while the database is a restored copy that no one has confirmed.
    held_since = models.DateTimeField(null=True)
