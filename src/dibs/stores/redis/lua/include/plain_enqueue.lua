--#include head
-- The usual enqueue: new tasks of one lane, due now, with no parents, limits, expiry or unique string.
-- It stores what inserts.lua would, without the cost of setting up the includes or of a table for each task.

-- The places in a draft; see wire.py.
local ID, NAME, QUEUE, PAYLOAD, PRIORITY, DELAY, ORIGIN, RARE = 1, 2, 3, 4, 5, 6, 7, 8

-- False, with nothing written, unless all of the drafts are such.
local function enqueue_plain(inserts)
  local count, first = #inserts, inserts[1]
  if count == 0 or count > CHUNK then
    return false
  end
  local name, queue, seq, priority, score = first[NAME], first[QUEUE], meta.seq, 0, '0'
  local lane, ids, seen, specs = pair(queue, name), {}, {}, {}
  local states, payloads, live, ready = {}, {}, {}, {}
  for n = 1, count do
    local params = inserts[n]
    local id, given, rare, most, keep, has_spec = params[ID], params[RARE], '', NONE, NONE, 0
    if params[DELAY] ~= 0 or params[NAME] ~= name or params[QUEUE] ~= queue or seen[id] then
      return false
    elseif given then
      for field in pairs(given) do
        if field ~= 'spec' and field ~= 'max_attempts' and field ~= 'keep' and field ~= 'digest' then
          return false
        end
      end
      rare = given.digest and pack({ digest = given.digest }) or ''
      most, keep = given.max_attempts or NONE, given.keep or NONE
      if given.spec then
        local size = #specs
        specs[size + 1], specs[size + 2], has_spec = id, given.spec, 1
      end
    end
    if meta.buried >= now and call('HEXISTS', RECEIPTS, stored_key(id, params[ORIGIN])) == 1 then
      return false
    end
    if params[PRIORITY] ~= priority then
      priority = params[PRIORITY]
      score = format('%d', -priority)
    end
    seq = seq + 1
    local a, b = 2 * n - 1, 2 * n
    ids[n], seen[id] = id, true
    states[a], payloads[a], live[a], ready[a] = id, id, format('%d', seq), score
    states[b] =
      spack(BASE, FRESH, seq, now, most, keep, has_spec, #lane, lane, #rare, rare, now, params[ORIGIN], priority)
    payloads[b], live[b], ready[b] = params[PAYLOAD], id, spack(RANK, 1, now, seq, id)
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
