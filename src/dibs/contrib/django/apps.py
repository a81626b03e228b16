"""The entry in INSTALLED_APPS, which brings the management command and the system checks."""

from django.apps import AppConfig
from django.core import checks


class DibsConfig(AppConfig):
    name = "dibs.contrib.django"
    label = "dibs"

    def ready(self) -> None:
        # Importing this also notes the real databases' names, before a test runner changes them.
        from dibs.contrib.django import framework

        checks.register(framework.check_settings)
