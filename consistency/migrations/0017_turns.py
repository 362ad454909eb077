import django.db.models.deletion
from django.db import migrations, models
from django.db.models.functions import Now


class Migration(migrations.Migration):

    dependencies = [
        ('consistency', '0016_steadier_plans'),
    ]

    # Threads first, the order in which runs and decisions lock these tables.
    operations = [
        migrations.AddField(
            model_name='thread',
            name='turn_fence',
            field=models.BigIntegerField(db_default=0),
        ),
        migrations.AddField(
            model_name='thread',
            name='previous_run',
            field=models.BigIntegerField(null=True),
        ),
        migrations.AddField(
            model_name='thread',
            name='previous_turn_fence',
            field=models.BigIntegerField(db_default=0),
        ),
        migrations.AddField(
            model_name='run',
            name='is_input_waiting',
            field=models.BooleanField(db_default=False),
        ),
        migrations.AddField(
            model_name='run',
            name='order_format',
            field=models.SmallIntegerField(db_default=1),
        ),
        migrations.AddIndex(
            model_name='run',
            index=models.Index(condition=models.Q(('is_input_waiting', True)), fields=['thread', 'id'], name='waiting_inputs'),
        ),
        migrations.AddField(
            model_name='run',
            name='begins_turn',
            field=models.BooleanField(db_default=False),
        ),
        migrations.AddIndex(
            model_name='run',
            index=models.Index(condition=models.Q(('stop', 'rollback')), fields=['thread', 'fence'], name='rolled_back_runs'),
        ),
        migrations.AddField(
            model_name='pendingaction',
            name='replaces',
            field=models.ForeignKey(db_constraint=False, db_index=False, null=True, on_delete=django.db.models.deletion.DO_NOTHING, related_name='+', to='consistency.pendingaction'),
        ),
        # Questions from before this may have been sent, so they count as sent. A default that is
        # dropped again fills them in without rewriting the table.
        migrations.AddField(
            model_name='pendingaction',
            name='sent_at',
            field=models.DateTimeField(null=True, db_default=Now()),
        ),
        migrations.AlterField(
            model_name='pendingaction',
            name='sent_at',
            field=models.DateTimeField(null=True),
        ),
    ]
