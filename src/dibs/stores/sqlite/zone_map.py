"""The zone map: the earliest and latest enqueue time of each block of seqs.

A block gets its row once, when the seqs move past it, so most enqueues write nothing here. A search reads
the tasks of the newest block instead, and those in the insert buffer.
"""

from __future__ import annotations

from collections.abc import Iterable

import msgspec

from dibs.core.queries import SeqRanges
from dibs.stores.contract import SEQ_BLOCK
from dibs.stores.sqlite.tx import Tx

_PAGE_BLOCKS = 2_000
_NO_BOUND = 2**62


def block_of(seq: int) -> tuple[int, int]:
    """The lowest and highest seq of the block that has this one."""
    lowest = seq - seq % SEQ_BLOCK
    return lowest, lowest + SEQ_BLOCK - 1


def note_full_blocks(tx: Tx) -> None:
    """Give a row to each block that this transaction's seqs have moved past."""
    if tx.seq != tx.stored_seq:
        passed = range(block_of(tx.stored_seq)[0], block_of(tx.seq)[0], SEQ_BLOCK)
        tx.many("note_block", [block_of(seq) for seq in passed])


def forget_empty_blocks(tx: Tx, deleted_seqs: Iterable[int]) -> None:
    tx.many("delete_block_if_empty", list({block_of(seq) for seq in deleted_seqs}))


def seq_ranges(tx: Tx, since: int | None, until: int | None, before: int | None) -> SeqRanges:
    period = -_NO_BOUND if since is None else since, _NO_BOUND if until is None else until
    before = _NO_BOUND if before is None else before
    looked_at, last, full = tx.one("blocks_in_period", *period, before, _PAGE_BLOCKS)
    newest = tx.value("newest_in_period", *period, before, block_of(tx.seq)[0])
    blocks = {*msgspec.json.decode(full), *(block_of(seq)[0] for seq in msgspec.json.decode(newest))}
    return SeqRanges(_joined(blocks, before), last if looked_at == _PAGE_BLOCKS else None)


def _joined(blocks: Iterable[int], before: int) -> list[tuple[int, int]]:
    """The ranges of the blocks that start at these seqs, highest first, with neighbours joined."""
    ranges: list[tuple[int, int]] = []
    for lowest in sorted(blocks, reverse=True):
        if ranges and ranges[-1][0] == lowest + SEQ_BLOCK:
            ranges[-1] = lowest, ranges[-1][1]
        else:
            ranges.append((lowest, min(lowest + SEQ_BLOCK, before) - 1))
    return ranges
