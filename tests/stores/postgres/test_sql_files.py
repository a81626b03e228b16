"""The SQL can be read by someone who is new to it."""

import re

from dibs.stores.postgres import scripts

FUNCTION = re.compile(
    r"((?:^--.*\n)*)^CREATE (?:FUNCTION|PROCEDURE) @(\w+)\(((?s:.*?))LANGUAGE", re.MULTILINE
)


def test_every_function_has_a_header_with_its_arguments_and_reply():
    found = [match for path in scripts.function_files() for match in FUNCTION.findall(path.read_text())]
    assert len(found) == scripts.functions().count("CREATE ") - scripts.functions().count("CREATE TYPE ")
    for header, name, signature in found:
        arguments = re.findall(
            r"(?:^|,)\s*(?:INOUT |VARIADIC )?(?!OUT )(\w+) ", signature.split("RETURNS")[0]
        )
        assert header, name
        assert [argument for argument in arguments if f"`{argument}`" not in header] == [], name
        assert "RETURNS void" in signature or "returns" in header.lower(), name


def test_no_line_is_longer_than_110_columns():
    lines = [line for path in scripts.FOLDER.glob("*.sql") for line in path.read_text().splitlines()]
    assert [line for line in lines if len(line) > 110] == []
