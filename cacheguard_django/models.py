from django.db import models


class Dashboard(models.Model):
    """Has no table. It gives the dashboard its place in the admin, and its permission."""

    id = models.AutoField(primary_key=True)

    class Meta:
        managed = False
        default_permissions = ("view",)
        verbose_name_plural = "dashboard"
