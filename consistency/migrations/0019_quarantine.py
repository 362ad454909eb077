from django.db import migrations


class Migration(migrations.Migration):

    dependencies = [
        ('consistency', '0018_decisions'),
    ]

    operations = []
