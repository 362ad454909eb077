import consistency.approvals.models
import django.contrib.postgres.fields
import django.db.models.functions.datetime
from django.db import migrations, models


class Migration(migrations.Migration):

    dependencies = [
        ('auth', '0012_alter_user_first_name_max_length'),
        ('consistency', '0017_turns'),
    ]

    operations = [
        migrations.AddField(
            model_name='pendingaction',
            name='asked_again_because',
            field=models.TextField(choices=[('migrated', 'Migrated'), ('changed', 'Changed'), ('corrected', 'Corrected'), ('undelivered', 'Undelivered'), ('refused', 'Refused')], db_default=''),
        ),
        migrations.AddField(
            model_name='pendingaction',
            name='edited_proposals',
            field=models.BinaryField(null=True),
        ),
        migrations.AddField(
            model_name='pendingaction',
            name='named_groups',
            field=django.contrib.postgres.fields.ArrayField(base_field=models.TextField(), db_default=[], size=None),
        ),
        migrations.CreateModel(
            name='FormerGroupName',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('name', models.TextField()),
                ('until', models.DateTimeField(db_default=django.db.models.functions.datetime.Now())),
                ('group', models.ForeignKey(db_constraint=False, on_delete=consistency.approvals.models.protect_if_named, related_name='+', to='auth.group')),
            ],
        ),
    ]
