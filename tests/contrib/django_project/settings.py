import os

import django

BACKPORT = django.VERSION < (6,) or "USE_BACKPORT" in os.environ

SECRET_KEY = "for tests"
ALLOWED_HOSTS = ["testserver"]
ROOT_URLCONF = "shop.views"
USE_TZ = "NAIVE_TIMES" not in os.environ
TIME_ZONE = "Asia/Tokyo"
INSTALLED_APPS = ["dibs.contrib.django", "shop", *(["django_tasks"] if BACKPORT else [])]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
DATABASES = {
    "default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "shop.db", "ATOMIC_REQUESTS": True},
    "other": {"ENGINE": "django.db.backends.sqlite3", "NAME": "other.db"},
}
_STORE = {"URL": os.environ["QUEUE_URL"], "NAMESPACE": os.environ["QUEUE_NAMESPACE"]}
TASKS = {
    "default": {
        "BACKEND": "dibs.contrib.django.DibsBackend",
        "QUEUES": ["default", "mail"],
        "OPTIONS": {**_STORE, "BACKOFF": 0, "MODULES": ["shop.reports"]},
    },
    "eager": {
        "BACKEND": "dibs.contrib.django.DibsBackend",
        "OPTIONS": {**_STORE, "NAMESPACE": _STORE["NAMESPACE"] + "eager", "ENQUEUE_ON_COMMIT": False},
    },
    "inline": {
        "BACKEND": f"{'django_tasks' if BACKPORT else 'django.tasks'}.backends.immediate.ImmediateBackend"
    },
}
