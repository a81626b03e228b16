"""The versions of what a run measures."""

import json

from benchmarks.environments import HOME, REQUIREMENTS, on_node, output, queue_of

_REPORT = """
import importlib.metadata, json, platform, sqlite3, sys
found = {"Python": platform.python_version(), "SQLite": sqlite3.sqlite_version}
have = {package.name.lower(): package.version for package in importlib.metadata.distributions()}
print(json.dumps(found | {name: have[name] for name in sys.argv[1:] if name in have}))
"""
_SHARED = ("uvloop", "hiredis", "psycopg", "asyncpg", "taskiq-redis", "awa-pg")


def versions(driver: str, interpreter: str) -> dict[str, str]:
    if on_node(driver):
        found = {"Node": output(interpreter, "--version").lstrip("v")}
        for pin in (REQUIREMENTS / f"{driver}.txt").read_text().split():
            name = pin.rpartition("@")[0]
            found[name] = json.loads((HOME / driver / "node_modules" / name / "package.json").read_text())[
                "version"
            ]
        return found
    return json.loads(output(interpreter, "-c", _REPORT, queue_of(driver), *_SHARED))
