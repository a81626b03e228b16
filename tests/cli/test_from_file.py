import json
import os
import pty
import sys
from pathlib import Path

import pytest

from dibs import Client, StoreUnavailable
from dibs.cli.rows import json_rows, spool

APP = """
import enum, uuid
from dataclasses import dataclass
from datetime import date, datetime, time
from decimal import Decimal
from typing import Literal

import dibs

app = dibs.App()

class Size(enum.Enum):
    S = "small"
    L = "large"

@dataclass
class Point:
    x: int

@app.task(queue="billing", max_attempts=7)
def bill(order_id: int, customer: str, price: float, due: date, zip: str): ...

@app.task
def kinds(
    n: int = 5, x: float = 0.5, d: Decimal = Decimal(0), yes: bool = False, day: date = None,
    at: datetime = None, clock: time = None, size: Size = Size.S, level: Literal[1, 2] = 1,
    uid: uuid.UUID = None, points: list[Point] = (), code: int | str = 0,
): ...

@app.task
def mail(to: str, cc: str | None, subject: str = "Hello"): ...

@app.task(limit=dibs.Limit("tenant:{tenant}", concurrency=1))
def sync(n: int, tenant: str = "main"): ...

@app.task(unique="one")
def single(n: int): ...
"""
HEADER = "order_id,customer,price,due,zip\n"
BODY = '1001,Zoë,12.5,2030-03-15,01234\n1002,"Lee, Ann",1234.75,2030-01-02,90210\n'
CLEAN = HEADER + BODY
BILLS = [
    {"order_id": 1001, "customer": "Zoë", "price": 12.5, "due": "2030-03-15", "zip": "01234"},
    {"order_id": 1002, "customer": "Lee, Ann", "price": 1234.75, "due": "2030-01-02", "zip": "90210"},
]
LINES = "".join(json.dumps(bill, ensure_ascii=False) + "\n" for bill in BILLS)
RUSSIAN = b"name\n" + "Привет".encode("cp1251")
TYPED = "--app", "file_shop:app"


def separated(separator):
    return CLEAN.replace(",", separator).replace(f"Lee{separator}", "Lee,")


SAVED = {
    "clean": CLEAN,
    **{
        name: CLEAN.encode(name)
        for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
    },
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "doubled line ends": CLEAN.replace("\n", "\r\r\n"),
    "no last line end": CLEAN.rstrip(),
    "semicolons": separated(";").replace('"', ""),
    "tabs": separated("\t"),
    "bars": separated("|"),
    "sep line": "sep=;\n" + separated(";"),
    "decimal commas": separated(";").replace("12.5", "12,5").replace("1234.75", "1.234,75"),
    "capitals": HEADER.upper() + BODY,
    "labels": "Order ID ,Customer,Price,Due,ZIP\n" + BODY,
    "spaces": CLEAN.replace(",", ", ").replace("Lee,  ", "Lee, ").replace("Zoë", "Zoë\xa0"),
    "blank rows": "\n" + HEADER + "\n  \n" + BODY + ",,,,\n\n",
    "title": "Orders, March 2030\n\n" + CLEAN,
    "padded title": "Orders,,,,\n,,,,\n" + CLEAN,
    "quoted title": '"Big" orders\n' + CLEAN,
    "export details": "Source,CRM\nExported,2030-01-01\n\n" + CLEAN,
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "two files joined": "".join(f"\ufeff{HEADER}{line}\n" for line in BODY.splitlines()),
    "separate accents": CLEAN.replace("ë", "e\u0308"),
    "code fence": f"```csv\n{CLEAN}```\n",
}
JSON_SAVED = {
    "lines": LINES,
    "utf-16 lines": LINES.replace("\n", "\r\n\r\n").encode("utf-16"),
    "array": json.dumps(BILLS),
    "indented": json.dumps(BILLS, indent=2).encode("utf-8-sig"),
    "cp1252": LINES.encode("cp1252"),
    "comment and commas": "// orders\n[" + LINES.replace("\n", ",\n") + "]",
    "code fence": f"```json\n{LINES}```",
}


@pytest.fixture(autouse=True)
def shop(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("file_shop.py").write_text(APP)
    yield
    sys.modules.pop("file_shop", None)


def save(content):
    Path("rows").write_bytes(content.encode() if isinstance(content, str) else content)
    return "--from", "rows"


@pytest.fixture
def read(local_cli):
    def read(name, content, *flags):
        result = local_cli("enqueue", name, *save(content), "--dry-run", *flags)
        read.said = result.stderr
        return [json.loads(line) for line in result.stdout.splitlines()]

    return read


@pytest.fixture
def refusal(local_cli):
    def refusal(name, content, *flags):
        message = local_cli.error("enqueue", name, *save(content), *flags)["message"]
        assert not Path("dibs.db").exists()
        return message

    return refusal


@pytest.mark.parametrize("form", SAVED)
def test_a_table_gives_the_same_tasks_however_it_was_saved(read, form):
    assert read("bill", SAVED[form], *TYPED) == BILLS
    assert read("bill", SAVED[form]) == [{name: str(value) for name, value in b.items()} for b in BILLS]


@pytest.mark.parametrize("form", JSON_SAVED)
def test_json_gives_the_same_tasks_however_it_was_saved(read, form):
    assert read("bill", JSON_SAVED[form], *TYPED) == read("bill", JSON_SAVED[form]) == BILLS


def test_json_is_the_same_wherever_a_chunk_ends(read, monkeypatch):
    rows = [{"a": "x" * n + "é😀", "b": False, "c": [-1.5e-7, None]} for n in range(40)]
    text = "// a comment that is longer than the margin\n" + json.dumps(rows, indent=1)
    for size in (1, 7, 50):
        monkeypatch.setattr(json_rows, "_CHUNK", size)
        assert read("job", text) == rows


@pytest.mark.parametrize(
    ("column", "cell", "value"),
    [
        ("n", "12.0", 12),
        ("n", "1.2e3", 1200),
        ("n", "1.001E+03", 1001),
        ("x", "1,001E+03", 1001.0),
        ("n", "1,234,567", 1234567),
        ("n", "12,34,567", 1234567),
        ("n", "１２", 12),  # noqa: RUF001
        ("n", "9007199254740993", 9007199254740993),
        ("x", "1\xa0234,5", 1234.5),
        ("x", "\u22120,125", -0.125),
        ("x", "1'234.5", 1234.5),
        ("d", "19.90", "19.90"),
        ("yes", "TRUE", True),
        ("yes", "no", False),
        ("day", "31.01.2030", "2030-01-31"),
        ("day", "1/31/2030", "2030-01-31"),
        ("day", "2030/1/2", "2030-01-02"),
        ("day", "2 Jan 2030", "2030-01-02"),
        ("day", "January 2, 2030", "2030-01-02"),
        ("day", "2030-01-02 00:00:00", "2030-01-02"),
        ("at", "2030-01-02T09:00Z", "2030-01-02T09:00:00Z"),
        ("at", "2030-01-02 09:00:01.5 +0100", "2030-01-02T09:00:01.500000+01:00"),
        ("at", "1/31/2030 12:05 AM", "2030-01-31T00:05:00"),
        ("clock", "9:30 pm", "21:30:00"),
        ("size", "LARGE", "large"),
        ("level", "2", 2),
        ("uid", "F" * 32, "ffffffff-ffff-ffff-ffff-ffffffffffff"),
        ("points", '[{""x"": 1}]', [{"x": 1}]),
        ("code", "007", "007"),
    ],
)
def test_a_cell_is_converted_by_its_annotation(read, column, cell, value):
    assert read("kinds", f'{column}\n"{cell}"\n', *TYPED) == [{column: value}]


@pytest.mark.parametrize(
    ("column", "cell", "cause"),
    [
        ("n", "12.5", "not a whole number"),
        ("n", "1.000", "could be 1.000 or 1000; give --decimal"),
        ("n", "1.23457E+11", "may have lost digits"),
        ("n", "10²", "not a number"),
        ("x", "1,234", "could be 1234 or 1.234; give --decimal"),
        *(
            ("x", cell, "not a number")
            for cell in ("NaN", "inf", "n/a", "#DIV/0!", "12 kg", "5%", "1_0", "1,2,3")
        ),
        ("x", "1e999", "too large"),
        ("yes", "maybe", "not true or false"),
        ("day", "01/02/2030", "could be 2030-02-01 or 2030-01-02; give --dates dmy or mdy"),
        ("day", "31/01/30", "full year"),
        ("day", "2030-02-30", "not a date"),
        ("day", "45366", "spreadsheet's day number"),
        ("day", "2030-01-02 09:00", "time of day"),
        ("at", "2030-01-02 25:00", "not a date"),
        ("size", "huge", "huge"),
        ("points", "1, 2", "must be JSON"),
    ],
)
def test_a_cell_that_is_wrong_or_ambiguous_is_refused_with_its_line(refusal, column, cell, cause):
    message = refusal("kinds", f'{column}\n\n"{cell}"\n', *TYPED)
    assert "rows: line 3:" in message and f"'{column}'" in message and cause in message


@pytest.mark.parametrize(
    ("content", "flags", "first", "told"),
    [
        ("x;n\n1.234;1\n2,5;2\n", (), {"x": 1234.0, "n": 1}, "line 3 has a decimal comma"),
        ("x;n\n1,234;1\n", (), {"x": 1.234, "n": 1}, "usually has a decimal comma"),
        ("x,n\n1.234,1\n", (), {"x": 1.234, "n": 1}, "usually has a decimal point"),
        ("x;n\n2,5;1.000\n", (), {"x": 2.5, "n": 1000}, "'1.000' is read as 1000"),
        ("x;n\n1.234;1\n", ("--decimal", "point"), {"x": 1.234, "n": 1}, "Would"),
        (
            "day\n01/02/2030\n" + "2030-01-01\n" * 300 + "13/02/2030",
            (),
            {"day": "2030-02-01"},
            "line 303 has",
        ),
        ("day\n01/02/2030\n", ("--dates", "mdy"), {"day": "2030-01-02"}, "Would"),
        ("n\n007\n", (), {"n": 7}, "leading zeros"),
        ("at\n2030-01-02\n", (), {"at": "2030-01-02T00:00:00"}, "no time zone"),
        ('{"d": 0.12345678901234567890, "N": 3.0}', (), {"d": "0.12345678901234567890", "n": 3}, "Would"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_what_settles_a_reading_is_told(read, content, flags, first, told):
    assert read("kinds", content, *TYPED, *flags)[0] == first
    assert told in read.said


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "it is empty"),
        (b"PK\x03\x04...", "save the sheet as CSV"),
        (RUSSIAN, "line 2: it is neither UTF-8 nor Western"),
        ("name\n表計算\n".encode("shift_jis"), "--encoding"),
        (
            "name\nZoë\n".encode() + "José\n".encode("cp1252"),
            "line 3: it is not UTF-8, though part of line 2",
        ),
        (("name\n" + "Zoë\n" * 99).encode() + "José\n".encode("cp1252"), "line 101: it is not UTF-8"),
        (CLEAN.encode("utf-16")[:-1], "not whole, valid utf-16"),
        ('a,b\n1,"x\n2,y\n', "line 2: a quoted cell is never closed"),
        ('a,b\n1,"x\ny"\n2,3,4\n5,6\n', "line 4: the header has 2 cells, and this has 3"),
        ("a,b\n1,2\n3,4\n5\n", "line 4: the header has 2 cells, and this has 1"),
        ("a,a\n1,2\n", "line 1: two columns are named 'a'"),
        ("a,A\n1,2\n", "'a' and 'A' both give 'a'"),
        (",a,b\n0,1,2\n", "column '#1' has no name"),
        ("ann@example.com,7\nbo@example.com,8\n", "line 1: 'ann@example.com' is a value"),
        ("name\nLee, Ann\nKim, Bo\n", "line 1: this could be a title"),
        ("a,b;c\n1,2;3\n", "give --separator"),
        ("weight,size\n(kg),(m)\n1,2\n", "line 2: this looks like column names or units"),
        ("Orders, March\n\nid,n\n1,2\n", "line 3: this looks like column names"),
        ("Mailing list\n\nemail\na@example.com\n", "line 3: this looks like column names"),
        ('{"a": 1}\n{"a": NaN}\n', "line 2: NaN is not a finite number"),
        ('{"a": 1}\n\n{"a": 1, "a": 2}\n', "line 3: the key 'a' is given twice"),
        ("{\"a\": 1}\n{'a': 1}\n", "line 2: not JSON"),
        ('{"a": 1}\n{"a": ', "line 2: not JSON where the file ends"),
        ('[{"a": 1},\n{"a": 2}', "line 2: the array has no closing ]"),
        ('[{"a": 1}]\n[{"a": 2}]', "line 2: there is more after"),
        ("[1, 2]", "line 1: a row must be an object"),
        ('{"a":' + "[" * 100_000, "line 1: it is nested too deeply"),
        ("a\n" + "x" * 1_100_000, "line 2: payload of 'job' is"),
    ],
    ids=lambda value: ascii(value[:24]),
)
def test_a_file_that_cannot_be_read_for_sure_is_refused_with_the_cause(refusal, content, cause):
    assert cause in refusal("job", content)


def test_options_settle_what_was_refused(read):
    assert read("job", RUSSIAN, "--encoding", "cp1251") == [{"name": "Привет"}]
    assert read("job", "a,b;c\nx,y;3\n", "--separator", ";") == [{"a,b": "x,y", "c": "3"}]
    assert read("job", "Orders, March\n\nid,n\n1,2\n", "--header-line", "3") == [{"id": "1", "n": "2"}]
    assert read("job", ",a,b\n0,1,2\n", "--skip", "#1", "--column", "b=c") == [{"a": "1", "c": "2"}]
    assert read("job", "Name,n\n e\u0308 ,1\n", "--verbatim") == [{"Name": " e\u0308 ", "n": "1"}]


def test_without_a_type_cells_stay_text_and_it_says_so(read):
    assert read("job", "n,zip,userId\n7,007,1.10\n") == [{"n": "7", "zip": "007", "userId": "1.10"}]
    assert "'n', 'userId' stay text" in read.said
    assert read("job", "n,zip\n7,007\n", "--type", "n=int") == [{"n": 7, "zip": "007"}]
    assert "Warning" not in read.said


def test_an_empty_cell_is_the_default_or_none_or_empty_text(read, refusal):
    assert read("mail", "to,cc,subject\n,,Hi\nann,bo,\n", *TYPED) == [
        {"to": "", "cc": None, "subject": "Hi"},
        {"to": "ann", "cc": "bo"},
    ]
    assert "line 2: column 'price': it is empty" in refusal("bill", CLEAN.replace("12.5", ""), *TYPED)


def test_an_unknown_column_is_left_out_only_if_no_argument_lacks_one(read, refusal):
    assert read("mail", "to,cc,subject,seen\na,b,c,d\n", *TYPED) == [{"to": "a", "cc": "b", "subject": "c"}]
    assert "column 'seen' is left out" in read.said
    assert "--column 'subjcet=subject'" in refusal("mail", "to,cc,subjcet\na,b,c\n", *TYPED)
    assert "no column gives the argument 'cc'" in refusal("mail", "to\na\n", *TYPED)


def test_a_value_that_is_an_arguments_name_does_not_make_its_row_the_header(refusal):
    assert "line 1: no column gives" in refusal("sync", "number,answer\n1,y\n2,n\n3,4\n", *TYPED)


def test_columns_in_another_order_give_the_same_payload(read):
    assert [list(row) for row in read("mail", "cc,to\na,b\n", *TYPED)] == [["to", "cc"]]


def test_problems_are_listed_up_to_ten_and_stay_text(local_cli):
    said = local_cli("enqueue", "kinds", *save("n\n" + "\x1b[2J\n" * 25), *TYPED, status=1).stderr
    assert said.count("is not a number") == 10 and "and 15 more" in said and "\x1b" not in said


def test_a_dry_run_makes_no_store(local_cli):
    counts = local_cli.json("enqueue", "bill", *save(CLEAN), "--dry-run", "--key-field", "order_id")
    assert counts == {"rows": 2, "enqueued": 2, "existing": 0, "dry_run": True}
    assert not Path("dibs.db").exists()


@pytest.mark.parametrize(
    "flags",
    [
        *(
            f"--from rows {flag}"
            for flag in ("{}", "--key k", "--unique u", "--wait", "--type a=b", "--column a")
        ),
        *("--from rows --encoding hex", "--from rows --separator ab", "--dry-run", "--key-field id"),
    ],
)
def test_options_that_do_not_go_together_are_bad_usage(local_cli, flags):
    save(CLEAN)
    assert local_cli.error("enqueue", "bill", *flags.split(), status=2)["type"] == "UsageError"


def test_what_is_wrong_beside_the_rows_is_refused(local_cli, refusal):
    assert (
        "absent.csv: it cannot be read" in local_cli.error("enqueue", "a", "--from", "absent.csv")["message"]
    )
    assert "no column 'id'" in refusal("bill", CLEAN, "--key-field", "id")
    assert "line 3: the key field 'id' needs" in refusal("a", "id,n\n1,1\n,2\n", "--key-field", "id")
    assert "is on line 2 too" in refusal("a", "id,n\n1,1\n1,2\n", "--key-field", "id")
    assert "enqueue the parent first" in refusal("bill", CLEAN, "--after", "abc", "--dry-run")
    assert "all rows would give one task" in refusal("single", "n\n1\n2\n", *TYPED)


@pytest.mark.shared
def test_rows_become_tasks_in_order_with_their_options(cli, client):
    said = cli(
        "enqueue", "bill", "--from", "-", *TYPED, "--priority", "4", input=CLEAN.encode("utf-16")
    ).stdout
    assert said == "Enqueued 2 tasks.\n"
    tasks = [claim.task for claim in client.claim_many(5)]
    assert [task.payload for task in tasks] == BILLS
    assert {(task.queue, task.max_attempts, task.priority) for task in tasks} == {("billing", 7, 4)}
    cli("enqueue", "sync", *save("n,tenant\n1,\n2,acme\n"), *TYPED)
    assert [limit.key for limit in client.limits()] == ["tenant:acme", "tenant:main"]


@pytest.mark.shared
def test_a_rerun_with_a_key_field_adds_no_duplicates(cli, client):
    def load(content):
        counts = cli.json("enqueue", "bill", *save(content), *TYPED, "--key-field", "ORDER ID")
        return counts["enqueued"], counts["existing"]

    assert [load(CLEAN), load(SAVED["decimal commas"]), load(LINES + LINES)] == [(2, 0), (0, 2), (0, 4)]
    assert load(CLEAN + "1003,Bo,1,2030-01-01,1\n") == (1, 2)
    assert [task.key for task in client.list()] == ["1003", "1002", "1001"]


@pytest.mark.shared
def test_a_fault_in_the_last_part_of_a_file_stores_nothing(cli, client, monkeypatch):
    monkeypatch.setattr(spool, "MAX_BATCH", 10)
    rows, flags = "n,x\n" + "".join(f"{n},1\n" for n in range(35)), (*TYPED, "--key-field", "n")
    assert "line 37" in cli.error("enqueue", "kinds", *save(rows + "oops,1\n"), *flags)["message"]
    held = client.enqueue("kinds", {"n": 34, "x": 2.0}, key="34")
    message = cli.error("enqueue", "kinds", *save(rows), *flags)["message"]
    assert f"line 36: the key '34' already names task {held.id}" in message
    assert client.count() == 1


@pytest.mark.stores("sqlite")
def test_a_load_that_is_cut_off_says_where_and_can_be_finished(cli, client, monkeypatch):
    monkeypatch.setattr(spool, "MAX_BATCH", 10)
    command = "enqueue", "job", *save("n\n" + "".join(f"{n}\n" for n in range(25))), "--key-field", "n"
    whole = Client.enqueue_many

    def only_the_first(self, tasks):
        if client.count():
            raise StoreUnavailable("gone")
        return whole(self, tasks)

    with monkeypatch.context() as patch:
        patch.setattr(Client, "enqueue_many", only_the_first)
        assert "10 tasks stored, from above line 12" in cli(*command, status=1).stderr
    assert (cli.json(*command)["enqueued"], client.count()) == (15, 25)


def test_a_terminal_shows_a_progress_bar(local_cli):
    ours, theirs = pty.openpty()
    with local_cli.start("enqueue", "bill", *save(CLEAN), stderr=theirs, env={"TERM": "xterm"}) as process:
        os.close(theirs)
        shown = b""
        while b"Storing" not in shown:
            shown += os.read(ours, 4096)
        assert process.stdout.read() == "Enqueued 2 tasks.\n"
    os.close(ours)
