-- Applies the writes of one process's handlers, each under its own token. A resend gets the first answers.
--
-- Keys: tasks, receipts, and each task's steps, history, logs, edges and limits.
-- Arguments: the writer's id, the batch's number, the Writes (see wire.write).
-- Reply: [time, a Written for each].
--#include writes
--#include wire

local writer, number, batch = unpack(args)
local receipt_key, plain_ok = 'write:' .. writer, pack({ 'ok' })

local function written_piece(verdict, existing, granted)
  if verdict == 'ok' and not (existing or granted) then
    return plain_ok
  end
  return list({
    pack(verdict),
    list_of(existing or {}, step_piece),
    list_of(granted or {}, function(at)
      return pack(at ~= NONE and at or nil)
    end),
  })
end

-- A receipt has the batch's number, and {index, verdict, permits} for each answer that is more than a plain OK.
local function answer_again(notable)
  local firsts, pieces = {}, {}
  for _, answer in ipairs(notable) do
    firsts[answer[1]] = answer
  end
  for n, one in ipairs(batch) do
    local _, verdict, granted = unpack(firsts[n] or { n, 'ok' })
    local existing = {}
    for _, step in ipairs(verdict == 'ok' and one[WRITE_STEPS] or {}) do
      existing[#existing + 1] = steps.find(one[WRITE_ID], step[1]) or nil
    end
    pieces[n] = written_piece(verdict, existing, granted)
  end
  return pieces
end

local receipt = history.receipt(receipt_key)
if receipt then
  local last_number, notable = cmsgpack.unpack(receipt)
  if number == last_number then
    return list({ pack(now), list(answer_again(notable)) })
  elseif number < last_number then
    return list({ pack(now), list_of(batch, function()
      return written_piece('stale')
    end) })
  end
end

local ids, log_ids, pieces, notable = {}, {}, {}, {}
for n, one in ipairs(batch) do
  ids[n] = one[WRITE_ID]
  log_ids[#log_ids + 1] = one[WRITE_APPENDS] and pair(ids[n], one[WRITE_APPENDS][1])
end
if log_ids[1] then
  logs.preload(log_ids)
end
for n, packed in ipairs(fetch(TASKS, ids)) do
  local verdict, existing, granted = writes.check(batch[n], packed), nil, nil
  if verdict == 'ok' then
    existing, granted = writes.apply(batch[n])
  end
  if verdict ~= 'ok' or granted then
    notable[#notable + 1] = { n, verdict, granted }
  end
  pieces[n] = written_piece(verdict, existing, granted)
end
history.put_receipt(receipt_key, pack(number, notable))
return commit(list({ pack(now), list(pieces) }))
