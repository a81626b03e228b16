-- Counting deleted tasks out of the zone map (see seqs.lua), so that a block goes with its last task.
--#include buffer
--#include seqs

local release_seq
do
  -- How many tasks this script has deleted, by the lowest seq of their block.
  local deleted = {}

  function release_seq(seq)
    local first = seq - seq % $SEQ_BLOCK
    deleted[first] = (deleted[first] or 0) + 1
  end

  deferred_writes[#deferred_writes + 1] = function()
    for first, count in pairs(deleted) do
      local member = call('ZRANGEBYSCORE', SEQ_BLOCKS, scores[first], scores[first])[1]
      if meta.seq < first + $SEQ_BLOCK then
        meta.block_tasks = max(meta.block_tasks - count, 0)
      elseif member then
        local _, earliest, latest, held = sunpack(SEQ_BLOCK_MEMBER, member)
        if held > count then
          call('ZADD', SEQ_BLOCKS, scores[first], spack(SEQ_BLOCK_MEMBER, first, earliest, latest, held - count))
        end
        call('ZREM', SEQ_BLOCKS, member)
      end
      deleted[first] = nil
    end
  end
end
