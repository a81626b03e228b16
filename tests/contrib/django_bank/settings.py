import json
import os

import django

BACKPORT = django.VERSION < (6,)

SECRET_KEY = "for tests"
ALLOWED_HOSTS = ["testserver", "127.0.0.1"]
ROOT_URLCONF = "bank.urls"
TIME_ZONE = "Asia/Tokyo"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
INSTALLED_APPS = ["dibs.contrib.django", "bank", *(["django_tasks"] if BACKPORT else [])]
DATABASES = {
    "default": {**json.loads(os.environ["BANK_DATABASE"]), "ATOMIC_REQUESTS": True},
    "other": {"ENGINE": "django.db.backends.sqlite3", "NAME": "other.db"},
}
TASKS = {
    "default": {
        "BACKEND": "dibs.contrib.django.DibsBackend",
        "QUEUES": ["default", "mail"],
        "OPTIONS": {**json.loads(os.environ.get("BANK_QUEUE", '{"DATABASE": "default"}')), "BACKOFF": 0},
    }
}

if "BANK_ADMIN" in os.environ:
    INSTALLED_APPS += [f"django.contrib.{name}" for name in ("admin", "auth", "contenttypes", "sessions")]
    MIDDLEWARE = [
        "django.contrib.sessions.middleware.SessionMiddleware",
        "django.middleware.csrf.CsrfViewMiddleware",
        "django.contrib.auth.middleware.AuthenticationMiddleware",
    ]
