from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("consistency", "0021_erased_keys")]

    operations = [
        migrations.AddField("run", "api_key", models.BigIntegerField(null=True)),
        migrations.AddField("pendingaction", "superseded_by", models.BigIntegerField(null=True)),
    ]
