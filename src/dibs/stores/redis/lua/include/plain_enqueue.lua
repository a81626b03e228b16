--#include head
-- The usual enqueue: new tasks of one lane, due now, with no parents, limits, expiry or unique string.
-- It stores what drafts.lua would, without the cost of setting up the includes or of a table for each task.

-- The places in a draft; see wire.py.
local ID, NAME, QUEUE, PAYLOAD, PRIORITY, DELAY, ORIGIN, RARE = 1, 2, 3, 4, 5, 6, 7, 8

-- False, with nothing written, unless all of the drafts are such.
local function enqueue_plain(drafts)
  local count, first = #drafts, drafts[1]
  if count == 0 or count > CHUNK then
    return false
  end
  local name, queue, ids, receipts, seen = first[NAME], first[QUEUE], { '' }, { '' }, {}
  for n = 1, count do
    local draft = drafts[n]
    local id = draft[ID]
    if draft[DELAY] ~= 0 or draft[NAME] ~= name or draft[QUEUE] ~= queue or seen[id] then
      return false
    elseif draft[RARE] then
      for field in pairs(draft[RARE]) do
        if field ~= 'spec' and field ~= 'max_attempts' and field ~= 'keep' and field ~= 'digest' then
          return false
        end
      end
    end
    ids[n], receipts[n], seen[id] = id, stored_key(id, draft[ORIGIN]), true
  end
  local known, buried = call('HMGET', TASKS, unpack(ids)), call('HMGET', RECEIPTS, unpack(receipts))
  for n = 1, count do
    if known[n] or buried[n] then
      return false
    end
  end

  local lane, seq, priority, score = pair(queue, name), meta.seq, 0, '0'
  local states, payloads, queued, ready, specs = { '', '' }, { '', '' }, { '', '' }, { '', '' }, {}
  for n = 1, count do
    local draft, id, a, b = drafts[n], ids[n], 2 * n - 1, 2 * n
    local given, rare, most, keep = draft[RARE], '', NONE, NONE
    if given then
      rare = given.digest and pack({ digest = given.digest }) or ''
      most, keep = given.max_attempts or NONE, given.keep or NONE
      if given.spec then
        local size = #specs
        specs[size + 1], specs[size + 2] = id, given.spec
      end
    end
    if draft[PRIORITY] ~= priority then
      priority = draft[PRIORITY]
      score = format('%d', -priority)
    end
    seq = seq + 1
    states[a], payloads[a], queued[a], ready[a] = id, id, format('%d', seq), score
    states[b] = spack(
      LAYOUT, 'queued', 'ready', #lane, lane, 0, '', 0, '', #rare, rare,
      priority, 0, 0, seq, now, now, NONE, NONE, NONE, most, 0, 0, keep, draft[ORIGIN]
    )
    payloads[b], queued[b], ready[b] = draft[PAYLOAD], id, spack(RANK, 1, now, seq, id)
  end
  call('HSET', TASKS, unpack(states))
  call('HSET', NS .. 'payload', unpack(payloads))
  if specs[1] then
    call('HSET', NS .. 'spec', unpack(specs))
  end
  call('ZADD', NS .. 'is:queued:' .. lane, unpack(queued))
  call('ZADD', NS .. 'ready:' .. lane, unpack(ready))
  if call('SADD', NS .. 'active', lane) == 1 then
    call('SADD', NS .. 'lanes', lane)
  end
  meta.seq, meta.hint = seq, true
  return true
end
