"""The versions of what a run measures."""

import json

from benchmarks.environments import HOME, output

_REPORT = """
import importlib.metadata, json, platform, sqlite3, sys
found = {"Python": platform.python_version(), "SQLite": sqlite3.sqlite_version}
have = {package.name.lower(): package.version for package in importlib.metadata.distributions()}
print(json.dumps(found | {name: have[name] for name in sys.argv[1:] if name in have}))
"""
_SHARED = ("uvloop", "hiredis", "psycopg", "asyncpg", "taskiq-redis", "awa-pg")


def versions(driver: str, interpreter: str) -> dict[str, str]:
    if driver == "bullmq":
        package = json.loads((HOME / driver / "node_modules" / driver / "package.json").read_text())
        return {"Node": output(interpreter, "--version").lstrip("v"), driver: package["version"]}
    return json.loads(output(interpreter, "-c", _REPORT, driver, *_SHARED))
