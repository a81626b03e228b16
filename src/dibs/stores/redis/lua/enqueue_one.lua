-- Stores one new task that passes `allows_fast_insert` in core/fast_paths.py, as enqueue.lua would. That script's
-- tables for a batch would cost a single task a third more.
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
local member = spack(READY_MEMBER, TOP_RANK - priority, 1, now, seq, #payload, 0, '', #id, id)
add_new_members(queue, name, lane, 1, member, '0', member)
save_meta()
return now
