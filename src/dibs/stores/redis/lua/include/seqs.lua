-- Giving out seqs, and noting their enqueue times in the zone map (see docs/internals/operating.md).
--
-- The block of the latest seq is in the namespace's state, which an enqueue writes anyway. It moves to the
-- sorted set `seq_blocks` when the next block begins.
--#include meta

local SEQ_BLOCKS = NS .. 'seq_blocks'
-- A block's lowest seq, which is also its score, its earliest and latest enqueue times, and its number of tasks.
local SEQ_BLOCK_MEMBER <const> = '<dddI4'

-- Moves `meta.seq` on for `count` tasks that were enqueued at `created_at`.
local function take_seqs(count, created_at)
  while count > 0 do
    local used = (meta.seq + 1) % $SEQ_BLOCK
    if used == 0 and meta.block_tasks > 0 then
      local first = meta.seq + 1 - $SEQ_BLOCK
      local member = spack(SEQ_BLOCK_MEMBER, first, meta.block_earliest, meta.block_latest, meta.block_tasks)
      call('ZADD', SEQ_BLOCKS, format('%d', first), member)
      meta.block_tasks = 0
    end
    if meta.block_tasks == 0 or created_at < meta.block_earliest then
      meta.block_earliest = created_at
    end
    if meta.block_tasks == 0 or created_at > meta.block_latest then
      meta.block_latest = created_at
    end
    local some = min(count, $SEQ_BLOCK - used)
    meta.seq, meta.block_tasks, count = meta.seq + some, meta.block_tasks + some, count - some
  end
end
