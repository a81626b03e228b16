"""Store URLs and namespaces, as they may be shown and as stores spell them."""

from __future__ import annotations

import hashlib
import re

_SECRET_OPTION = re.compile(
    r"(\w*(?:password|passwd|secret|token)\w*\s*=\s*)('(?:\\.|[^'\\])*'?|[^&\s]*)", re.IGNORECASE
)


def redact(url: str) -> str:
    """The URL without its passwords, even if it is malformed."""
    scheme, separator, rest = url.partition("://")
    if not separator or not re.fullmatch(r"[\w+.-]+", scheme):
        scheme, separator, rest = "", "", url
    if url.startswith("sqlite:///"):
        return _SECRET_OPTION.sub(r"\1***", url)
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
