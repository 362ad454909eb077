import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):

    dependencies = [
        ('consistency', '0018_decisions'),
    ]

    operations = [
        migrations.CreateModel(
            name='DueEffect',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('proposal', models.IntegerField()),
                ('name', models.TextField()),
                ('is_declared', models.BooleanField()),
                ('turn', models.BigIntegerField()),
                ('listed_at', models.DateTimeField(null=True)),
                ('closed_at', models.DateTimeField(null=True)),
            ],
        ),
        migrations.AlterField(
            model_name='effect',
            name='ttl',
            field=models.DurationField(null=True),
        ),
        migrations.AddField(
            model_name='dueeffect',
            name='action',
            field=models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='due_effects', to='consistency.pendingaction'),
        ),
        migrations.AddField(
            model_name='dueeffect',
            name='effect',
            field=models.ForeignKey(db_constraint=False, db_index=False, null=True, on_delete=django.db.models.deletion.DO_NOTHING, related_name='+', to='consistency.effect'),
        ),
        migrations.AddField(
            model_name='dueeffect',
            name='thread',
            field=models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, to='consistency.thread'),
        ),
        migrations.AddIndex(
            model_name='dueeffect',
            index=models.Index(condition=models.Q(('closed_at', None)), fields=['thread'], name='open_due_effects'),
        ),
        migrations.AddIndex(
            model_name='dueeffect',
            index=models.Index(condition=models.Q(('closed_at', None), ('listed_at__isnull', False)), fields=['id'], name='unfinished_in_order'),
        ),
    ]
