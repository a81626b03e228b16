"""A row of any size is refused in little memory, and the encoding is found wherever a file shows it."""

import json
import tracemalloc

import pytest

import dibs

EXPORT = '{"dibs_export":{"version":1,"fence":0}}\n'
MB = 1 << 20


def rows(local_cli, content):
    result = local_cli("enqueue", "job", "--from", "-", "--dry-run", input=content)
    return [json.loads(line) for line in result.stdout.splitlines()], result.stderr


@pytest.mark.parametrize(
    ("command", "start", "filler", "end", "message"),
    [
        ("enqueue", "a,b\n1,", "x", "\n", "line 2: this row runs on"),
        ("enqueue", "", "x", "", "line 1: this row runs on"),
        ("enqueue", "a,b\n" + "1,2\n" * 300 + '1,"', "x" * 1023 + "\n", "", "line 302: this row runs on"),
        ("enqueue", '{"a":1}\n{"a":"', "x", '"}\n', "line 2: this row runs on"),
        ("enqueue", '[{"a":"', "x", "", "line 1: this row runs on"),
        ("import", "", "x", "", "line 1: it is very long"),
        ("import", EXPORT + '{"task":{"payload":"', "x", '"}}\n', "line 2: it has a value of over 64 MB"),
        ("import", EXPORT + '{"task":{"after":[', '"' + "x" * 1021 + '",', "", "line 2: the task is cut"),
    ],
    ids=["cell", "no line end", "open quote", "JSON Lines", "array", "junk", "payload", "cut short"],
)
def test_a_huge_row_is_refused_without_being_held(local_cli, tmp_path, command, start, filler, end, message):
    path = tmp_path / "huge"
    path.write_text(start + filler * (70 * MB // len(filler)) + end)
    arguments = ("job", "--from") if command == "enqueue" else ()
    tracemalloc.start()
    try:
        error = local_cli.error(command, *arguments, str(path))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        path.unlink()
    assert message in error["message"]
    assert peak < 65 * MB


def test_a_file_may_be_longer_than_any_row(local_cli):
    table = "n,blob\n" + "0,x\n" * 200 + "".join(f"{n},{'x' * 3 * MB}\n" for n in range(4))
    result = local_cli("enqueue", "job", "--from", "-", "--dry-run", "--skip", "blob", input=table)
    assert [json.loads(line)["n"] for line in result.stdout.splitlines()[200:]] == ["0", "1", "2", "3"]
    array = json.dumps([{"n": n, "blob": "x" * 3 * MB} for n in range(4)])
    result = local_cli("enqueue", "job", "--from", "-", "--dry-run", "--skip", "blob", input=array)
    assert len(result.stdout.splitlines()) == 4


def test_an_exported_task_of_several_megabytes_is_imported(local_cli, tmp_path):
    first, second = (f"sqlite:///{tmp_path}/{name}.db" for name in "ab")
    with dibs.Client(first, max_payload=8 * MB) as source, dibs.Client(second) as target:
        task = source.enqueue("job", {"text": 'é"x' * MB})
        local_cli("import", "--url", second, input=local_cli("export", "--url", first).stdout)
        assert target.get(task) == task


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize(("above", "cell"), [(0, "£3.50"), (70, "Zoë")])
def test_the_first_accent_may_come_anywhere(local_cli, encoding, above, cell):
    text = "a,b\n" + f"0,{'plain ' * 170}\n" * above + f"1,{cell}\n"
    found, said = rows(local_cli, text.encode(encoding))
    assert found[-1] == {"a": "1", "b": cell}
    assert ("Windows-1252" in said) == (encoding == "cp1252")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("letter", "я表😀")
def test_a_long_run_of_wide_characters_is_read_at_any_offset(local_cli, encoding, letter):
    for offset in range(4):
        cell = "x" * offset + letter * 3_000
        assert rows(local_cli, f"a\n{cell}\n".encode(encoding))[0] == [{"a": cell}]
