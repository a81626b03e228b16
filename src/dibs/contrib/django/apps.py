"""The entry in INSTALLED_APPS, which is there for the management command."""

from django.apps import AppConfig


class DibsConfig(AppConfig):
    name = "dibs.contrib.django"
    label = "dibs"
