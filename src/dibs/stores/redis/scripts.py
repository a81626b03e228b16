"""Loading the Lua scripts.

A line `--#include NAME` is replaced by lua/include/NAME.lua, the first time that it appears in a script.
Inside a block it costs nothing unless that block runs, but what it defines is then visible only there.
`$NAME` is replaced by a constant that the scripts share with Python, and `$$` by a dollar sign.

Every run of a script creates its functions anew. For each outer local that a function uses, Lua 5.1 then
searches a list of the locals that functions have captured so far. Two more rules keep that list short:

- `local NAME <const> = VALUE` at the start of a line is a constant, as in Lua 5.4. VALUE replaces the word
  NAME everywhere but straight after a quote, so keep that word out of the rest of a string.
- After the line `--#scope`, the rest of the script is a function of its own, which starts a new list. Lua
  lets it use at most 60 of the locals above it.
"""

from __future__ import annotations

import hashlib
import re
from enum import StrEnum
from functools import cache
from importlib.resources import files
from string import Template

from msgspec import Struct

from dibs.core import hooks, records, rotation, writes
from dibs.core.exchange import Job
from dibs.stores import contract, migrations
from dibs.stores.redis.migrations import leading_to

# The channel for notifications. Users' ACLs name it, so it cannot be renamed.
CHANNEL = "hints"
READERS_CHANNEL = "readers"

# Every command that the scripts need, with placeholder arguments. Each new connection checks its ACL by them.
COMMANDS = (
    "TIME",
    *(f"{name} KEY" for name in ("DEL", "EXISTS", "HGETALL", "HLEN", "HVALS", "SMEMBERS", "UNLINK", "ZCARD")),
    *(f"{name} KEY 0" for name in ("HDEL", "HEXISTS", "HGET", "HMGET", "RPUSH", "SADD", "SMISMEMBER")),
    *(f"{name} KEY 0" for name in ("HSCAN", "HSTRLEN", "SRANDMEMBER", "SREM", "ZRANK", "ZREM", "ZSCORE")),
    *(f"{name} KEY 0 0" for name in ("HINCRBY", "HSET", "LRANGE", "LTRIM", "ZADD", "ZCOUNT", "ZRANGE")),
    *(f"{name} KEY 0 0" for name in ("ZRANGEBYLEX", "ZRANGEBYSCORE", "ZREMRANGEBYRANK", "ZREVRANGEBYSCORE")),
    *("HSETNX KEY 0 0", "LINDEX KEY 0", "LLEN KEY", "ZLEXCOUNT KEY 0 0"),
)

_INCLUDE = re.compile(r"--#include (\w+)\n")
_CONST = re.compile(r"\nlocal (\w+) <const> = (.+)")
# A word in capitals, unless it starts a string. The first letter comes first, which makes the search quick.
_CAPITALS = re.compile(r"([A-Z](?<![\w$'].)[A-Z_]+\b)")
# Lines of comment are dropped, since each process builds its scripts, and a new server compiles them.
_COMMENT = re.compile(r"\n *--(?!#).*")
_SCOPE = "--#scope\n"
# The type bytes of msgpack, for the replies that the scripts pack by themselves.
_MSGPACK = {
    "ARRAY16": 0xDC,
    "ARRAY32": 0xDD,
    "BIN32": 0xC6,
    "INT32": 0xD2,
    "INT64": 0xD3,
    "MAP16": 0xDE,
    "STR32": 0xDB,
}
_CONSTANTS = {
    **_MSGPACK,
    **{name: value for name, value in vars(records).items() if isinstance(value, int | str)},
    **{name: value.decode() for name, value in vars(records).items() if isinstance(value, bytes)},
    **{name: value for name, value in vars(contract).items() if isinstance(value, int)},
    "RUN_BUCKET": "".join(
        f"duration <= {bound} and 'run_le_{index}' or " for index, bound in enumerate(records.RUN_BUCKETS)
    )
    + f"'run_le_{len(records.RUN_BUCKETS)}'",
    "STATUSES": ", ".join(repr(status.value) for status in records.Status),
    "COMMANDS": ", ".join(map(repr, COMMANDS)),
    **{f"RULE_{name.upper()}": index for index, name in enumerate(records.Rule.__struct_fields__, 1)},
    **{f"PERMIT_{name.upper()}": index for index, name in enumerate(records.Permit.__struct_fields__, 1)},
    **{f"WAIT_{name.upper()}": index for index, name in enumerate(records.Wait.__struct_fields__, 1)},
    "HOOKS": hooks.HOOKS,
    "LOST_AS_JSON": hooks.LOST_AS_JSON.decode(),
    "KEEP_EMPTY_CHANNEL": writes.KEEP_EMPTY_CHANNEL,
    "READERS_CHANNEL": READERS_CHANNEL,
    "CHANNEL": CHANNEL,
    "MAX_CURSORS": rotation.MAX_CURSORS,
    "JOB_FIELDS": len(Job.__struct_fields__),
}


class Mode(StrEnum):
    """What a script does to the server's memory, as the line that tells the server so."""

    READS = "#!lua flags=no-writes\n"
    WRITES = "#!lua flags=allow-oom\n"  # goes on when memory is full, so that the backlog can drain
    ADDS = "#!lua\n"  # is refused, before it starts, when memory is full
    UNDECLARED = ""  # for a server that may be too old to read such a line


class Script(Struct, frozen=True):
    source: bytes
    sha: bytes
    writes: bool


def script(name: str, mode: Mode) -> Script:
    """The script in lua/<name>.lua."""
    return _build(name, mode, migrations.REVISION)


@cache
def _build(name: str, mode: Mode, revision: int) -> Script:
    text = Template(_scoped(_inline_constants(_expand(f"{name}.lua", set())))).substitute(
        _CONSTANTS, REVISION=revision, OLDEST_CLIENT=leading_to(revision).oldest_client
    )
    source = (mode.value + text).encode()
    return Script(
        source, hashlib.sha1(source, usedforsecurity=False).hexdigest().encode(), mode is not Mode.READS
    )


def _expand(path: str, included: set[str]) -> str:
    if path in included:
        return ""
    included.add(path)
    text = (files(__package__) / "lua" / path).read_text(encoding="utf-8")
    code = _COMMENT.sub("", "\n" + text)
    return _INCLUDE.sub(lambda line: _expand(f"include/{line[1]}.lua", included), code)


def _inline_constants(text: str) -> str:
    values: dict[str, str] = {}

    def inline(code: str) -> str:
        parts = _CAPITALS.split(code)
        return "".join(map(values.get, parts, parts))

    for name, value in _CONST.findall(text):
        values[name] = f"({inline(value)})"
    return inline(_CONST.sub("", text))


def _scoped(text: str) -> str:
    return text.replace(_SCOPE, "return (function()\n") + "end)()\n" * text.count(_SCOPE)
