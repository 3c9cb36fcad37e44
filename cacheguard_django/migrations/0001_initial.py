from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True
    operations = [
        migrations.CreateModel(
            name="Dashboard",
            fields=[("id", models.AutoField(primary_key=True, serialize=False))],
            options={"managed": False, "default_permissions": ("view",), "verbose_name_plural": "dashboard"},
        )
    ]
