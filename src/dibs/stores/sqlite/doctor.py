"""The checks of `dibs doctor`: whether this file's set-up could lose tasks."""

from __future__ import annotations

import os
import sqlite3
from pathlib import Path

from dibs.core.records import Finding
from dibs.stores.sqlite import files
from dibs.stores.sqlite.address import Address
from dibs.stores.sqlite.checkpoints import WAL_LIMIT

_NETWORK = ("nfs", "cifs", "smb", "9p", "afs", "ceph", "glusterfs", "lustre", "fuse", "virtiofs", "vboxsf")
_VOLATILE = ("tmpfs", "ramfs")


def diagnose(address: Address, revision: int) -> list[Finding]:
    findings = [Finding("ok", "schema", f"version {revision}"), _version(sqlite3.sqlite_version_info)]
    if address.path is None:
        return [
            *findings,
            Finding("warning", "persistence", "memory:// loses every task when the process ends"),
        ]
    path = os.path.realpath(address.path)
    if address.sync == "full":
        findings.append(Finding("ok", "persistence", "every commit is synced to disk"))
    else:
        findings.append(Finding("warning", "persistence", "with sync=normal, a power cut can undo commits"))
    return [*findings, _file_system(path, Path("/proc/self/mounts")), _wal(path)]


def _version(version: tuple[int, int, int]) -> Finding:
    text = ".".join(map(str, version))
    if version >= (3, 51, 3) or (3, 50, 7) <= version < (3, 51) or (3, 44, 6) <= version < (3, 45):
        return Finding("ok", "version", f"SQLite {text}")
    return Finding(
        "ok",
        "version",
        f"SQLite {text} can lose commits when a checkpoint races a write. dibs avoids that; other programs "
        "that write to this file should set PRAGMA wal_autocheckpoint=0",
    )


def _file_system(path: str, table: Path) -> Finding:
    try:
        mounts = [line.split() for line in table.read_text(errors="replace").splitlines()]
    except OSError:
        return Finding("warning", "file system", "cannot tell its type; it must be a local disk")
    kinds = {point.replace("\\040", " "): kind for _, point, kind, *_ in mounts}
    kind = next((kinds[str(folder)] for folder in Path(path).parents if str(folder) in kinds), "unknown")
    if kind.startswith(_NETWORK) and kind != "fuseblk":
        return Finding("danger", "file system", f"SQLite's locks do not hold on {kind}; use a local disk")
    if kind in _VOLATILE:
        return Finding("warning", "file system", f"{kind} loses every task when the machine restarts")
    return Finding("ok", "file system", kind)


def _wal(path: str) -> Finding:
    size = files.size(f"{path}-wal")
    if size > 8 * WAL_LIMIT:
        return Finding(
            "warning", "WAL", f"{size / 1e6:.0f} MB: a long read is keeping it from being folded in"
        )
    return Finding("ok", "WAL", f"{size / 1e6:.1f} MB")
