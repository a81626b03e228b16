-- The fast insert, for a batch whose tasks all pass `allows_fast_insert` in core/fast_paths.py.
-- It stores what enqueue.lua would, without loading the general code or making a table for each task.
--#include meta
--#include layouts

-- The fields of a new task, as `wire.inserts` sends them.
local ID, NAME, QUEUE, PAYLOAD, PRIORITY, ORIGIN, PLAIN, OPTIONS = 1, 2, 3, 4, 5, 6, 7, 8

-- Returns false, with nothing written, unless the tasks are all in one lane and their ids are all new.
local function fast_enqueue(inserts)
  local count, first = #inserts, inserts[1]
  if count == 0 or count > CHUNK then
    return false
  end
  local name, queue, seq, priority, score = first[NAME], first[QUEUE], meta.seq, 0, '0'
  local lane, ids, seen, specs = pair(queue, name), {}, {}, {}
  local states, payloads, live, ready = {}, {}, {}, {}
  local check_tombstones = meta.tombstones_until >= now
  for n = 1, count do
    local params = inserts[n]
    local id, payload, options = params[ID], params[PAYLOAD], params[OPTIONS]
    local optional, max_attempts, keep, has_spec = '', NONE, NONE, 0
    if params[NAME] ~= name or params[QUEUE] ~= queue or seen[id] then
      return false
    elseif check_tombstones and call('HEXISTS', RECEIPTS, tombstone_key(id, params[ORIGIN])) == 1 then
      return false
    elseif options then
      optional = options.digest and pack({ digest = options.digest }) or ''
      max_attempts, keep = options.max_attempts or NONE, options.keep or NONE
      if options.spec then
        local size = #specs
        specs[size + 1], specs[size + 2], has_spec = id, options.spec, 1
      end
    end
    if params[PRIORITY] ~= priority then
      priority = params[PRIORITY]
      score = format('%d', -priority)
    end
    seq = seq + 1
    -- Each array holds a command's arguments in pairs: field and value, or score and member.
    local a, b = 2 * n - 1, 2 * n
    ids[n], seen[id] = id, true
    states[a], payloads[a], live[a], ready[a] = id, id, format('%d', seq), score
    states[b] = spack(
      BASE, NEW, #payload, seq, now, max_attempts, keep, has_spec, #lane, lane, #optional, optional,
      now, params[ORIGIN], priority, 1
    )
    payloads[b], live[b], ready[b] = payload, id, spack(READY_MEMBER, 1, now, seq, id)
  end
  for _, known in ipairs(call('HMGET', TASKS, unpack(ids))) do
    if known then
      return false
    end
  end

  call('HSET', TASKS, unpack(states))
  call('HSET', NS .. 'payload', unpack(payloads))
  if specs[1] then
    call('HSET', NS .. 'spec', unpack(specs))
  end
  call('ZADD', NS .. 'is:live:' .. lane, unpack(live))
  call('ZADD', NS .. 'ready:' .. lane, unpack(ready))
  if call('SADD', NS .. 'active', lane) == 1 then
    call('SADD', NS .. 'lanes', lane)
  end
  meta.seq, meta.notify = seq, true
  return true
end
