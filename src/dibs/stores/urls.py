"""Store URLs and namespaces, as they may be shown and as stores spell them."""

from __future__ import annotations

import hashlib
import os
import re
from urllib.parse import parse_qsl, quote, unquote

from dibs.errors import ConfigError

_SECRET_OPTION = re.compile(
    r"(\w*(?:password|passwd|secret|token)\w*\s*=\s*)('(?:\\.|[^'\\])*'?|[^&\s]*)", re.IGNORECASE
)
_SQLITE = re.compile(r"sqlite(?:\+(?:aiosqlite|pysqlite))?:///([^?\0]+)(?:\?(.*))?", re.DOTALL)
# The options of libpq and of redis-py that name a file. "system" is libpq's word for the system's roots.
_FILE_OPTION = re.compile(
    r"(?<=[?&])(sslrootcert|sslcert|sslkey|sslcrl|sslcrldir|passfile|ssl_ca_certs|ssl_ca_path|ssl_certfile"
    r"|ssl_keyfile)=(?!system(?:&|$))([^&]+)"
)


def absolute(url: str, folder: str | None) -> str:
    """The URL with each relative path in it taken from `folder`, which is None if it has been deleted."""

    def base(path: str) -> str:
        if os.path.isabs(path):
            return ""
        if folder is None:
            raise ConfigError(
                f"url: {redact(url)!r} has a relative path, but the working directory has been deleted; "
                "write an absolute path"
            )
        return os.path.join(folder, "")

    if not (found := sqlite_file(url)):
        return _FILE_OPTION.sub(lambda given: f"{given[1]}={quote(base(unquote(given[2])))}{given[2]}", url)
    path, options = found
    if path == ":memory:":
        return url
    path = os.path.abspath(base(path) + path)
    if "?" in path:
        path, options = "file:" + quote(path, errors="surrogateescape"), {**options, "uri": "true"}
    query = "&".join(f"{quote(name)}={quote(value)}" for name, value in options.items())
    return f"sqlite:///{path}?{query}" if query else f"sqlite:///{path}"


def sqlite_file(url: str) -> tuple[str, dict[str, str]] | None:
    """The path and the options of a URL that names a SQLite file.

    The path is taken as written, except in the form `sqlite:///file:PATH?uri=true`, which is
    percent-encoded and so can hold a question mark.
    """
    if not (match := _SQLITE.fullmatch(url)):
        return None
    path, options = match[1], dict(parse_qsl(match[2] or "", keep_blank_values=True))
    if path.startswith("file:") and options.get("uri") == "true":
        del options["uri"]
        path = unquote(path.removeprefix("file:"), errors="surrogateescape")
    return (os.path.expanduser(path), options) if path and "\0" not in path else None


def redact(url: str) -> str:
    """The URL without its passwords, even if it is malformed."""
    scheme, separator, rest = url.partition("://")
    if not separator or not re.fullmatch(r"[\w+.-]+", scheme):
        scheme, separator, rest = "", "", url
    if url.startswith("sqlite:///"):
        path, mark, query = url.partition("?")
        return path + mark + _SECRET_OPTION.sub(r"\1***", query)
    # An unescaped password may hold "@", "/" or "?", so all that comes before the last "@" is suspect.
    credentials, at, place = rest.rpartition("@")
    if _SECRET_OPTION.search(credentials):
        return f"{scheme}{separator}***"
    if at:
        user, colon, _ = credentials.partition(":")
        credentials = f"{user}:***" if colon else "***"
    return scheme + separator + credentials + at + _SECRET_OPTION.sub(r"\1***", place)


def prefix(namespace: str) -> str:
    """A short lower-case identifier, safe in SQL and in Redis keys, that no other namespace has."""
    if namespace == "dibs":
        return "dibs"
    if re.fullmatch(r"[a-z0-9]{1,24}", namespace):
        return f"dibs_{namespace}"
    readable = re.sub(r"[^a-z0-9]", "", namespace.lower())[:10]
    return f"dibs_{readable}x_{hashlib.sha256(namespace.encode()).hexdigest()[:16]}"
