-- The fast completion, for a task that has the form FIRST_RUN and no dependents.
-- It does what settle.lua would, without making a table for each task.
--#include jobs

-- The longest result that is kept in a COMPLETION.
local MAX_INLINE_RESULT = 64

-- Returns the verdicts by position, with gaps for the outcomes that need settle.lua, and how many those are.
local function fast_settle(ids, tokens, data, non_completions)
  local count, verdicts = #ids, small_array()
  if count == 0 or count > CHUNK then
    return verdicts, count
  end
  local found = call('HMGET', TASKS, unpack(ids))
  local fanout = meta.has_edges == 1 and call('HMGET', NS .. 'fanout', unpack(ids)) or {}
  local states, leased, final, results = small_array(), small_array(), small_array(), {}
  local layout, by_lane, seen = STATE .. BASE_START, {}, {}
  -- Neighbouring tasks usually share their lane, `keep` and result, so the last of each is remembered.
  local done, earliest, lane, last_key, last_keep, score, last_inline, completion = 0, NONE
  for n = 1, count do
    local id, state = ids[n], found[n]
    local intact, form, _, token, _, _, _, _, _, _, started_at, _, _, _, _, _, _, seq, _, _, keep, _, key =
      pcall(sunpack, layout, state)
    if intact and form == FIRST_RUN and token == tokens[n] and data[n] and now - started_at < MAX_DURATION
      and not (non_completions[n] or fanout[n] or seen[id]) then
      if keep ~= last_keep then
        local wake_at = now + (keep ~= NONE and keep or $KEEP_COMPLETED)
        last_keep, score, earliest = keep, format('%d', wake_at), min(earliest, wake_at)
      end
      if key ~= last_key then
        lane = by_lane[key]
          or { count = 0, duration = 0, live = small_array(), completed = small_array(), buckets = {} }
        last_key, by_lane[key] = key, lane
      end
      local inline = data[n]
      if #inline > MAX_INLINE_RESULT or inline == '' then
        local size = #results
        results[size + 1], results[size + 2], inline = id, inline, ''
      end
      if inline ~= last_inline then
        last_inline, completion = inline, spack(COMPLETION, COMPLETED, now, #inline, inline)
      end
      done = done + 1
      local a, b, member = 2 * done - 1, 2 * done, spack(WAKE_MEMBER, seq, id)
      states[a], final[a] = id, score
      states[b], final[b], leased[done], verdicts[n] = completion .. state, member, member, 'ok'

      local duration = now > started_at and now - started_at or 0
      local at, bucket, completed = lane.count + 1, bucket_of(duration), lane.completed
      lane.count, lane.duration, lane.live[at] = at, lane.duration + duration, id
      completed[2 * at - 1] = format('%d', seq)
      completed[2 * at] = id
      lane.buckets[bucket] = (lane.buckets[bucket] or 0) + 1
    end
    seen[id] = true
  end
  if done == 0 then
    return verdicts, count
  end

  call('HSET', TASKS, unpack(states, 1, 2 * done))
  if results[1] then
    call('HSET', NS .. 'result', unpack(results))
  end
  call('ZREM', NS .. 'wake:leased', unpack(leased, 1, done))
  call('ZADD', NS .. 'wake:final', unpack(final, 1, 2 * done))
  for key, lane in pairs(by_lane) do
    local tallies, amount = NS .. 'tallies:' .. key, format('%d', lane.count)
    call('ZREM', NS .. 'is:live:' .. key, unpack(lane.live, 1, lane.count))
    call('ZADD', NS .. 'is:completed:' .. key, unpack(lane.completed, 1, 2 * lane.count))
    try_call('HINCRBY', tallies, 'run_time', format('%d', lane.duration))
    for bucket, some in pairs(lane.buckets) do
      try_call('HINCRBY', tallies, bucket, some == lane.count and amount or format('%d', some))
    end
  end
  meta.notify_readers = true
  meta.maintenance_at, meta.next_wake_at = min(meta.maintenance_at, earliest), min(meta.next_wake_at, earliest)
  return verdicts, count - done
end
