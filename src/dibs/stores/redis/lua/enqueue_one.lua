-- Stores one new task that passes `allows_fast_insert` in core/fast_paths.py, as enqueue.lua would. That script's
-- tables for a batch would cost a single task a fifth more.
--
-- Keys: tasks, payload, spec, tombstones, known_lanes, heads, and the indexes of the task's lane.
-- Arguments: id, name, queue, and then priority, origin, max_attempts, keep and digest unless all have their defaults.
--   ARGV[3] is the payload, and ARGV[4] the spec if there is one.
-- Reply: the time, or nil, with nothing written, if the id is not new.
--#include new_members

local id, name, queue, priority, origin, max_attempts, keep, digest = unpack(args, 1, 8)
local payload, spec, lane, seq = ARGV[3], ARGV[4], pair(queue, name), meta.seq + 1
local optional = digest and pack({ digest = digest }) or ''
priority, origin = priority or 0, origin or 0
if meta.tombstones_until >= now and call('HEXISTS', NS .. 'tombstones', tombstone_of(id, origin)) == 1 then
  return nil
end
local packed = spack(
  BASE, NEW, #payload, 1, seq, now, max_attempts or NONE, keep or NONE, spec and 1 or 0, #lane, lane, #optional,
  optional, now, origin, priority
)
if call('HSETNX', TASKS, id, packed) == 0 then
  return nil
end
call('HSET', NS .. 'payload', id, payload)
if spec then
  call('HSET', NS .. 'spec', id, spec)
end
call('ZADD', NS .. 'is:live:' .. lane, format('%d', seq), id)

local group, rank = pair(lane, ''), TOP_RANK - priority
local key, member = NS .. 'group:' .. group, spack(READY_MEMBER, rank, 1, now, seq, #payload, 0, '', #id, id)
local head = call('ZRANGE', key, '0', '0')[1]
call('ZADD', key, '0', member)
if not head or goes_before(rank, head) then
  local prefix = lane_prefix(false, queue, name)
  local open, by_lane = open_entries(prefix, group, 0, member)
  call('ZADD', HEADS, '0', open, '0', by_lane)
  if head then
    call('ZREM', HEADS, open_entries(prefix, group, 0, head))
  else
    call('ZADD', NS .. 'known_lanes', 'NX', format('%d', seq), lane)
  end
end
take_seqs(1, now)
meta.notify = true
save_meta()
return now
