"""Print what scripts/test hands to pip, all of it derived from pyproject.toml and constraints.txt.

requirements.py install GROUP   dibs, every extra and a dependency group (pip has --group only from 25.1)
requirements.py pinned          the constraints in constraints.txt
requirements.py lowest          the same, with each direct dependency at the lowest version that dibs allows
"""

import re
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
EXTRAS = PYPROJECT["project"]["optional-dependencies"]
# Each of these must match the version of a direct dependency, so pip is left to choose it.
COMPANIONS = {"opentelemetry-sdk", "psycopg-binary", "pydantic-graph"}


def name_of(requirement):
    return re.match(r"[\w.-]*", requirement)[0].lower().replace("_", "-")


def members(group):
    for entry in PYPROJECT["dependency-groups"][group]:
        yield from [entry] if isinstance(entry, str) else members(entry["include-group"])


def install(group):
    return [f"-e .[{','.join(EXTRAS)}]", *members(group)]


def pinned():
    return (ROOT / "constraints.txt").read_text().splitlines()


def lowest():
    direct = [*PYPROJECT["project"]["dependencies"], *(entry for extra in EXTRAS.values() for entry in extra)]
    floors = []
    for requirement in direct:
        versions, semicolon, marker = requirement.partition(";")
        bound = re.search(r">=\s*([\w.]+)", versions)
        if not bound:
            sys.exit(f"pyproject.toml: give {requirement!r} a lower bound with >=, so that it can be tested")
        floors.append(f"{name_of(requirement)}=={bound[1]}{semicolon}{marker}")
    replaced = COMPANIONS.union(map(name_of, direct))
    return floors + [line for line in pinned() if name_of(line) not in replaced]


if __name__ == "__main__":
    command = {"install": install, "pinned": pinned, "lowest": lowest}[sys.argv[1]]
    print(*command(*sys.argv[2:]), sep="\n")
