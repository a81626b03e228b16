"""Fill django-celery-beat's real tables, import them, and print what happened as JSON."""

import json
from datetime import UTC, datetime, timedelta

import django
from click.testing import CliRunner
from django.core.management import call_command

import dibs
from dibs.cli import main
from tests.contrib.celery.beat_project.celery import app

TARGET = "tests.contrib.celery.beat_project.celery:app"


def command(*arguments):
    result = CliRunner().invoke(main, [*arguments, "--json"], catch_exceptions=False)
    assert result.stdout, result.stderr
    return {"status": result.exit_code, "output": json.loads(result.stdout)}


def stored():
    found = app.dibs.client.schedules()
    return {one.name: [one.cron or one.every, one.tz, one.queue, one.paused] for one in found if one.stored}


django.setup()
call_command("migrate", verbosity=0)
from django_celery_beat import models  # noqa: E402

now, day = datetime.now(UTC), timedelta(days=1)
yearly = {"interval": models.IntervalSchedule.objects.create(every=365, period="days")}
cron = {"minute": "0", "hour": "9", "day_of_month": "1-7", "day_of_week": "mon", "timezone": "Asia/Tokyo"}
call = {"args": "[1]", "kwargs": '{"a": 2}', "headers": '{"who": "ops"}', "queue": "reports", "priority": 0}
for name, fields in {
    "first monday": {"crontab": models.CrontabSchedule.objects.create(**cron), **call},
    "disabled": {**yearly, "enabled": False},
    "later": {**yearly, "start_time": now + day},
    "expired": {**yearly, "expires": now - day},
    "in code": yearly,
    "taken": yearly,
    "bad json": {**yearly, "args": "[1,"},
    "bad cron": {"crontab": models.CrontabSchedule.objects.create(minute="61")},
    "solar": {"solar": models.SolarSchedule.objects.create(event="sunset", latitude=0, longitude=0)},
    "once": {"clocked": models.ClockedSchedule.objects.create(clocked_time=now + day), "one_off": True},
}.items():
    models.PeriodicTask.objects.create(name=name, task="note", **fields)
client = app.dibs.client
client.put_schedule("taken", "other", every=10**9)

seen = {"dry": command("import-beat", TARGET, "--dry-run"), "after dry": stored()}
seen |= {"first": command("import-beat", TARGET), "after first": stored()}
ticks = [client.trigger_schedule(name).id for name in ("first monday", "later")]
dibs.Worker(app.__dibs_app__()).run(until_idle=True)
sent, early = (client.get(tick).result for tick in ticks)
seen |= {"result": app.AsyncResult(sent).result, "early": early}
models.PeriodicTask.objects.filter(name="later").delete()
models.CrontabSchedule.objects.update(hour="10")
seen |= {"second": command("import-beat", TARGET), "after second": stored()}
print(json.dumps(seen | {"doctor": command("doctor", "--app", TARGET)}))
