import os

SECRET_KEY = "test"
INSTALLED_APPS = ["django_celery_beat"]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": os.environ["BEAT_DATABASE"]}}
TIME_ZONE = "Europe/Berlin"
USE_TZ = True

CELERY_BEAT_SCHEDULER = "django_celery_beat.schedulers:DatabaseScheduler"
CELERY_BEAT_SCHEDULE = {"in code": {"task": "note", "schedule": 10**9}}
CELERY_TASK_TIME_LIMT = 5
