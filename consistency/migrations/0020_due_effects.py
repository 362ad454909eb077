from django.db import migrations


class Migration(migrations.Migration):

    dependencies = [
        ('consistency', '0019_quarantine'),
    ]

    operations = []
