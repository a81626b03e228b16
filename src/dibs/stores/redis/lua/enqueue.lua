--#include head

-- A lone plain draft, due now. An idle worker waits for this, so it is written out with no table.
if not args then
  local id, name, queue, payload, spec = unpack(ARGV, 2, 6)
  local priority, most, keep = 0, nil, nil
  if spec then
    priority, most, keep = tonumber(ARGV[7]), tonumber(ARGV[8]), tonumber(ARGV[9])
    spec = spec ~= '' and spec or nil
  end
  local lane, seq = pair(queue, name), meta.seq + 1
  local state = spack(
    BASE, FRESH, seq, now, most or NONE, keep or NONE, spec and 1 or 0, #lane, lane, 0, '', now, 0, priority
  )
  local buried = meta.buried >= now and call('HEXISTS', RECEIPTS, stored_key(id, 0)) == 1
  if not buried and call('HSETNX', TASKS, id, state) == 1 then
    call('HSET', NS .. 'payload', id, payload)
    if spec then
      call('HSET', NS .. 'spec', id, spec)
    end
    call('ZADD', NS .. 'is:live:' .. lane, format('%d', seq), id)
    local score = priority == 0 and '0' or format('%d', -priority)
    call('ZADD', NS .. 'ready:' .. lane, score, spack(RANK, 1, now, seq, id))
    if call('SADD', NS .. 'active', lane) == 1 then
      call('SADD', NS .. 'lanes', lane)
    end
    meta.seq, meta.notify = seq, true
    save_meta()
    return now
  end
  args = { { { id, name, queue, payload, priority, 0, 0, { spec = spec, max_attempts = most, keep = keep } } } }
end

--#include plain_enqueue

if enqueue_plain(args[1]) then
  save_meta()
  return now
end

-- An include costs time only from here on.
--#include inserts

local answers, refusal = enqueue(args[1])
if refusal then
  return refusal
elseif not next(answers) then
  return commit(now)
end
--#include reply

-- The caller has the payloads that it has just sent. Past one page, a task is named by its id alone.
local pieces, room = {}, $PAGE_BYTES
for n, params in ipairs(args[1]) do
  if answers[n] and room > 0 then
    local task = indexed(answers[n])
    -- A task that was just made from this draft has the very same table of parents.
    local own = task.after and params[RARE] and task.after == params[RARE].after
    pieces[n] = record_piece(task, own)
    room = room - #pieces[n]
  else
    pieces[n] = pack(answers[n])
  end
end
return commit(list({ pack(now), list(pieces) }))
