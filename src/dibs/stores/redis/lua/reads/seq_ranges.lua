-- Reads one page of the zone map, highest seqs first, and joins the blocks that overlap a period.
--
-- Keys: meta, seq_blocks.
-- Arguments: since, until and before, any of which may be nil.
-- Reply: [the ranges as [lowest seq, highest seq], the `before` of the next page or nil].
--#include seqs

local since, till, before = args[1] or -NONE, args[2] or NONE, min(args[3] or NONE, meta.seq + 1)
local ranges = {}

local function consider(first, earliest, latest)
  local low, high, above = max(first, 1), min(first + $SEQ_BLOCK, before) - 1, ranges[#ranges]
  if latest < since or earliest >= till or low > high then
    return
  elseif above and above[1] <= high + 1 then
    above[1] = low
  else
    ranges[#ranges + 1] = { low, high }
  end
end

if meta.block_tasks > 0 then
  consider(meta.seq - meta.seq % $SEQ_BLOCK, meta.block_earliest, meta.block_latest)
end
local members = call('ZREVRANGEBYSCORE', SEQ_BLOCKS, format('(%.0f', before), '-inf', 'LIMIT', 0, CHUNK)
for n = 1, #members do
  consider(sunpack(SEQ_BLOCK_MEMBER, members[n]))
end
local next_before = #members == CHUNK and sunpack(SEQ_BLOCK_MEMBER, members[CHUNK]) or nil
return spack('>BI2c0', $ARRAY16, 2, pack(ranges, next_before))
