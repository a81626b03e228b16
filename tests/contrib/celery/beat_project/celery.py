import os

from dibs.contrib.celery import Celery

os.environ["DJANGO_SETTINGS_MODULE"] = "tests.contrib.celery.beat_project.settings"

app = Celery("beat_project")
app.config_from_object("django.conf:settings", namespace="CELERY")


@app.task(name="note", bind=True)
def note(self, *args, **kwargs):
    return [args, kwargs, self.request.periodic_task_name, self.request.headers["who"]]
