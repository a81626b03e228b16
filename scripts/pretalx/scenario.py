"""Have pretalx enqueue its own tasks, run `dibs worker`, and check what they did.

run.py starts this in pretalx's environment and in an empty directory. Its argument is the static folder.
"""

import io
import logging
import os
import select
import socket
import subprocess
import sys
import time
import zipfile
from collections import Counter
from email import message_from_bytes, policy
from pathlib import Path

import django
from aiosmtpd.controller import Controller
from django.core.management import call_command

APP = "pretalx.celery_app:app"
HERE = Path.cwd()


class Mailbox:
    """Keeps what the mail server is given, and passes nothing on."""

    def __init__(self):
        self.messages = []

    async def handle_DATA(self, server, session, envelope):
        self.messages.append(message_from_bytes(envelope.content, policy=policy.default))
        return "250 OK"


def check(passed, what):
    print("ok    " if passed else "FAILED", what, flush=True)
    if not passed:
        sys.exit(1)


def configure(static, mail_port, proxy_port):
    (HERE / "pretalx.cfg").write_text(
        f"[filesystem]\ndata = {HERE}/data\nstatic = {static}\n"
        f"[mail]\nhost = 127.0.0.1\nport = {mail_port}\nfrom = pretalx@conference.test\n"
        # pretalx runs its tasks inline unless it has a broker, and wants a backend to be named.
        f"[celery]\nbroker = sqlite:///{HERE}/queue.db\nbackend = dibs\n"
    )
    os.environ["PRETALX_CONFIG_FILE"] = str(HERE / "pretalx.cfg")
    os.environ["DJANGO_SETTINGS_MODULE"] = "pretalx.settings"
    # Any request for the web would come to this script's own socket, which never answers.
    for name in ("http_proxy", "https_proxy", "all_proxy"):
        os.environ[name] = os.environ[name.upper()] = f"http://127.0.0.1:{proxy_port}"
    os.environ["no_proxy"] = os.environ["NO_PROXY"] = ""
    django.setup()
    logging.getLogger("mail.log").setLevel(logging.WARNING)  # This is the mail server's.


def create_conference(static):
    from pretalx.common.models.settings import GlobalSettings
    from pretalx.event.models import Event
    from pretalx.person.models import User

    quietly = {"verbosity": 0, "stdout": io.StringIO()}
    call_command("migrate", **quietly)
    GlobalSettings().settings.update_check_enabled = False
    if not (static / "staticfiles.json").exists():
        call_command("collectstatic", interactive=False, **quietly)
    User.objects.create_superuser(password=os.urandom(16).hex(), email="admin@conference.test", name="Admin")
    call_command("create_test_event", seed="1", **quietly)
    User.objects.update(get_gravatar=False)
    # pretalx sends nothing to the example domains that its test data uses.
    for user in User.objects.all():
        User.objects.filter(pk=user.pk).update(email=f"user{user.pk}@conference.test")
    Event.objects.update(email="team@conference.test")
    return Event.objects.get()


def use_conference(event):
    """Do what organisers do. Returns the speakers' addresses, and the user who has uploaded a picture."""
    from django.core.files.base import ContentFile
    from PIL import Image

    event.feature_flags["export_html_on_release"] = True
    event.save()
    speakers = list(event.speakers)[:5]
    for speaker in speakers:
        event.queued_mails.create(
            to=speaker.email, subject="Your slides", text="Please **upload** them."
        ).send()
    speakers[0].reset_password(event=event)
    picture = io.BytesIO()
    Image.new("RGB", (2000, 2000), "teal").save(picture, "PNG")
    speakers[0].avatar.save("portrait.png", ContentFile(picture.getvalue()))
    speakers[0].process_image("avatar", generate_thumbnail=True)
    event.release_schedule("final", notify_speakers=False)
    call_command("runperiodic")
    return [speaker.email for speaker in speakers], speakers[0]


def main():
    static, mailbox = Path(sys.argv[1]), Mailbox()
    with socket.create_server(("127.0.0.1", 0)) as free:
        mail_port = free.getsockname()[1]
    server = Controller(mailbox, hostname="127.0.0.1", port=mail_port, server_hostname="conference.test")
    server.start()
    proxy = socket.create_server(("127.0.0.1", 0))
    configure(static, mail_port, proxy.getsockname()[1])

    from django_scopes import scopes_disabled
    from pretalx.agenda.management.commands.export_schedule_html import get_export_zip_path
    from pretalx.celery_app import app

    with scopes_disabled():
        event = create_conference(static)
        addresses, pictured = use_conference(event)
        titles = {
            talk.submission.code: talk.submission.title for talk in event.current_schedule.scheduled_talks
        }
    export, client = get_export_zip_path(event), app.dibs.client
    idle = not (mailbox.messages or export.exists() or pictured.avatar_thumbnail)
    check(idle, f"{client.count(status='queued')} tasks are queued, and none has had any effect")

    dibs = [sys.executable, "-m", "dibs"]
    subprocess.run([*dibs, "doctor", "--app", APP], check=True)
    # pretalx's SQLite takes one writer at a time, and two exports of one event would share a folder.
    with subprocess.Popen([*dibs, "worker", APP, "--processes", "1", "--quiet"]) as worker:
        give_up_at = time.monotonic() + 600
        while worker.poll() is None and time.monotonic() < give_up_at:
            if all(task.finished_at for task in client.list(limit=1_000)):
                break
            time.sleep(0.5)
        worker.terminate()
    check(worker.returncode == 0, "the worker ran, and stopped when it was told to")
    server.stop()

    tasks = client.list(limit=1_000).items
    for (name, status), count in sorted(Counter((task.name, task.status) for task in tasks).items()):
        print(f"{count:6} {status} {name}")
    check(all(task.status == "completed" for task in tasks), f"all {len(tasks)} tasks completed")
    slides = sorted(mail["To"] for mail in mailbox.messages if "Your slides" in mail["Subject"])
    check(slides == sorted(addresses), f"each of {len(addresses)} speakers got their mail once, by SMTP")
    resets = [mail["To"] for mail in mailbox.messages if "password" in mail["Subject"].lower()]
    check(resets == [pictured.email], "the mail to reset a password arrived")
    with zipfile.ZipFile(export) as archive:
        files = archive.namelist()
    has_pages = all(any(f"/talk/{code}/" in name for name in files) for code in titles)
    check(
        titles and has_pages,
        f"the export has {len(files)} files, with a page for each of {len(titles)} talks",
    )
    pictured.refresh_from_db()
    check(pictured.avatar_thumbnail and pictured.avatar_thumbnail.width < 2000, "the picture has a thumbnail")
    check(not select.select([proxy], [], [], 0)[0], "nothing tried to reach the web")


if __name__ == "__main__":
    main()
