"""Django with the queue in its own database. The project, and most of the checks, are in django_bank/."""

import contextlib
import json
import os
import random
import secrets
import signal
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict

import dibs
from tests.support.waiting import wait_until

PROJECT = Path(__file__).parent / "django_bank"
sql_stores = pytest.mark.stores("sqlite", "postgres")


class Bank:
    def __init__(self, folder, url, database):
        self.folder, self.url, self.database = folder, url, database

    def env(self, **more):
        return {
            **os.environ,
            "PYTHONPATH": os.pathsep.join([str(PROJECT), *filter(None, [os.environ.get("PYTHONPATH")])]),
            "DJANGO_SETTINGS_MODULE": "settings",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "BANK_DATABASE": json.dumps(self.database),
            **more,
        }

    def python(self, *arguments, **env):
        done = subprocess.run(
            [sys.executable, *arguments], cwd=self.folder, env=self.env(**env), capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    def manage(self, *arguments, **env):
        return self.python(PROJECT / "manage.py", *arguments, **env)

    def scenarios(self, *names, **env):
        files = [PROJECT / "scenarios" / f"{name}.py" for name in names]
        options = ["-q", "--tb=short", "-c", os.devnull, "--confcutdir", PROJECT, "-p", "no:cacheprovider"]
        self.python("-m", "pytest", *options, *files, **env)

    def row(self, sql):
        is_file = self.url.startswith("sqlite")
        db = sqlite3.connect(self.database["NAME"]) if is_file else psycopg.connect(self.url)
        with contextlib.closing(db):
            return db.execute(sql).fetchone()


def sqlite_bank(folder):
    path = folder / "bank?.db"  # A URL would take the rest of this name for its options.
    database = {"ENGINE": "django.db.backends.sqlite3", "NAME": str(path)}
    url = f"sqlite:///file:{folder}/bank%3F.db?uri=true"
    return Bank(folder, url, database | {"OPTIONS": {"transaction_mode": "IMMEDIATE"}})


@pytest.fixture
def bank(store_kind, url, tmp_path):
    if store_kind == "sqlite":
        yield sqlite_bank(tmp_path)
        return
    name, server = f"bank{secrets.token_hex(4)}", conninfo_to_dict(url)
    with psycopg.connect(url, autocommit=True) as db:
        db.execute(f"CREATE DATABASE {name}")
        database = {"ENGINE": "django.db.backends.postgresql", "NAME": name}
        database |= {key.upper(): server.get(key, "") for key in ("user", "password", "host", "port")}
        yield Bank(tmp_path, f"{url.rpartition('/')[0]}/{name}", database)
        db.execute(f"DROP DATABASE {name} WITH (FORCE)")


@sql_stores
def test_enqueues_and_steps_share_djangos_transactions(bank, store_kind):
    # Declaring a task is the same on every database.
    bank.scenarios("enqueueing", "steps", *(["declaring"] if store_kind == "sqlite" else []))


@pytest.mark.stores("postgres")
@pytest.mark.long
def test_the_queue_connects_as_django_does(bank):
    role = f"{bank.database['NAME']} owner"
    with psycopg.connect(bank.url) as db:
        db.execute(f'CREATE ROLE "{role}"; GRANT ALL ON SCHEMA public TO "{role}"')
    bank.database["PASSWORD"] = bank.database["PASSWORD"] or "p@ss /?&=%word"
    bank.database["OPTIONS"] = {"assume_role": role, "server_side_binding": True, "application_name": "a b"}
    bank.scenarios("enqueueing", "steps")
    assert bank.row("SELECT tableowner FROM pg_tables WHERE tablename = 'dibs__tasks'") == (role,)


@pytest.mark.shared
@pytest.mark.usually("redis")
def test_without_a_database_tasks_are_stored_after_the_commit(client, url, namespace, tmp_path):
    sqlite_bank(tmp_path).scenarios("enqueueing", BANK_QUEUE=json.dumps({"URL": url, "NAMESPACE": namespace}))


def test_the_dashboard_is_behind_the_staff_login(tmp_path):
    sqlite_bank(tmp_path).scenarios("dashboard", BANK_ADMIN="1")


@sql_stores
@pytest.mark.parametrize("flags", ["", pytest.param("--parallel 2", marks=pytest.mark.long)])
def test_a_projects_tests_leave_its_real_database_alone(bank, flags):
    bank.manage("test", "bank", *flags.split())
    catalog = "sqlite_master WHERE name" if bank.url.startswith("sqlite") else "pg_class WHERE relname"
    assert bank.row(f"SELECT count(*) FROM {catalog} LIKE 'dibs%'") == (0,)


@pytest.mark.long
def test_a_sqlite_test_database_can_be_a_file(tmp_path):
    bank = sqlite_bank(tmp_path)
    bank.database["TEST"] = {"NAME": "tests.db"}
    bank.manage("test", "bank")


def test_a_projects_tests_leave_a_queue_of_its_own_alone(tmp_path):
    sqlite_bank(tmp_path).manage("test", "bank", BANK_QUEUE=json.dumps({"URL": "sqlite:///real.db"}))
    assert not (tmp_path / "real.db").exists()


@pytest.mark.long
def test_the_dibs_command_takes_the_app(tmp_path):
    bank = sqlite_bank(tmp_path)
    with dibs.Client(bank.url) as client:
        made = [client.enqueue("bank.tasks.note", {"text": "a"}), client.enqueue("bank.tasks.echo")]
        bank.python("-m", "dibs", "worker", "dibs.contrib.django:app", "--until-idle")
        assert [task.status for task in client.get_many(made)] == ["completed"] * 2


@pytest.mark.long
def test_tasks_have_their_types(tmp_path):
    sqlite_bank(tmp_path).python("-m", "mypy", "--strict", PROJECT / "typed.py")


def credit_under_kills(bank, credits, outside_kills, **env):
    """Return the balance, the number of rows and of different rows, and how many processes were killed."""
    bank.manage(
        "shell",
        "--no-imports",
        "-c",
        f"""
from django.core.management import call_command
from django.db import transaction
from bank import models, tasks
call_command("migrate", run_syncdb=True)
with transaction.atomic():
    account = models.Account.objects.create(name="ada").pk
    for number in range({credits}):
        die = {{10: "before", 25: "after"}}.get(number % 50)
        (tasks.django_risky if number % 3 else tasks.risky).enqueue(account, number, die)
""",
    )
    command = [sys.executable, PROJECT / "manage.py", "dibs_worker", "--lease", "3", "--concurrency", "4"]
    workers, kills = [], 0

    def start():
        options = {"cwd": bank.folder, "env": bank.env(**env), "start_new_session": True}
        workers.append(subprocess.Popen([*command, "--verbosity", "0"], **options))

    def kill(worker):
        os.killpg(worker.pid, signal.SIGKILL)
        worker.wait()
        workers.remove(worker)

    with dibs.Client(bank.url) as client:
        try:
            for _ in range(2 if outside_kills else 1):
                start()
            # These take a whole worker and its child, at whatever instant they come.
            for mark in sorted(random.sample(range(credits * 9 // 10), outside_kills)):
                wait_until(lambda: client.count("completed") >= mark and client.count("running"), timeout=120)  # noqa: B023
                time.sleep(random.uniform(0, 0.01))
                kill(workers[0]), start()
                kills += 1
            wait_until(lambda: client.count("completed") == credits, timeout=150)
        finally:
            for worker in list(workers):
                kill(worker)
    (balance,) = bank.row("SELECT balance FROM bank_account")
    rows = bank.row("SELECT count(*), count(DISTINCT number) FROM bank_credit")
    deaths = len((bank.folder / "deaths").read_text().split())
    print(f"balance {balance}, rows {rows}; {deaths} children killed at a commit, {kills} workers at random")
    return balance, *rows, deaths + kills


@sql_stores
@pytest.mark.usually("postgres")
@pytest.mark.timeout(600)
@pytest.mark.parametrize(("credits", "kills"), [(30, 0), pytest.param(1_000, 20, marks=pytest.mark.long)])
def test_credits_under_kills_are_each_written_once(bank, credits, kills):
    *totals, killed = credit_under_kills(bank, credits, kills)
    assert totals == [credits] * 3 and killed > kills


@sql_stores
@pytest.mark.long
@pytest.mark.timeout(600)
def test_with_a_plain_step_some_are_written_twice(bank):
    balance, rows, different, _ = credit_under_kills(bank, 1_000, 20, BANK_PLAIN_STEP="1")
    assert balance == rows > different == 1_000
