-- The fast completion, for a task on its first claim. It does what settle.lua would, without decoding the task.
-- If the task has limits, lines or edges, settle.lua releases those afterwards, and only then removes its lease.
--#include jobs
--#include wakes

-- The longest result that is kept in a COMPLETION.
local MAX_INLINE_RESULT <const> = 64

-- The optional fields that are packed in `state` from `at` on, if a COMPLETION can end their task. It can if
-- the task is plain, or would be but for its limits, lines and parents.
local function releasable_fields(state, at, is_plain)
  local packed = sunpack('<I4c0', state, at)
  local optional = packed ~= '' and cmsgpack.unpack(packed) or {}
  for field in pairs(optional) do
    if not (is_simple_field(field) or field == 'limits' or field == 'cost' or field == 'after'
      or field == 'has_edges' or field == 'order' or field == 'order_position' or field == 'order_skips_dead'
      or field == 'debounce' or field == 'debounce_position') then
      return nil
    end
  end
  return (is_plain or optional.limits or optional.after or optional.order or optional.debounce) and optional
end

-- Returns the verdicts by position, with gaps for the outcomes that need settle.lua, and how many those are.
-- If some completed tasks have something to release, it also returns their optional fields by position, with
-- `id`, `seq`, `lane_key` and `has_dependents` added.
local function fast_settle(ids, tokens, data, non_completions)
  local count, verdicts = #ids, small_array()
  if count == 0 or count > CHUNK then
    return verdicts, count
  end
  local found = call('HMGET', TASKS, unpack(ids))
  local fanout = meta.has_edges == 1 and call('HMGET', NS .. 'fanout', unpack(ids)) or {}
  local states, leased, final, results = small_array(), small_array(), small_array(), {}
  local layout, by_lane, seen, ended = STATE .. BASE_START, {}, {}, 0
  -- Neighbouring tasks usually share their lane, `keep` and result, so the last of each is remembered.
  local done, earliest, to_release, lane, last_key, last_keep, score, last_inline, completion = 0, NONE
  for n = 1, count do
    local id, state = ids[n], found[n]
    local intact, form, _, token, _, place, _, _, claims, _, started_at, _, _, _, _, _, _, seq, _, _, keep, _, key,
      optional_at = pcall(sunpack, layout, state)
    local completes = intact and token == tokens[n] and data[n] and now - started_at < MAX_DURATION
      and not (non_completions[n] or seen[id])
    if completes and (form ~= FIRST_RUN or fanout[n]) then
      local task
      if (form == FIRST_RUN or form == GENERAL) and place == 'leased' and claims == 1 and started_at ~= NONE then
        intact, task = pcall(releasable_fields, state, optional_at, form == FIRST_RUN)
      end
      completes = intact and task
      if completes then
        task.id, task.seq, task.lane_key, task.has_dependents = id, seq, key, fanout[n] or nil
        to_release = to_release or {}
        to_release[n] = task
      end
    end
    if completes then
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
      states[b], final[b], verdicts[n] = completion .. state, member, 'ok'
      if not (to_release and to_release[n]) then
        ended = ended + 1
        leased[ended] = member
      end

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
  if ended > 0 then
    call('ZREM', NS .. 'wake:leased', unpack(leased, 1, ended))
  end
  wake_by('final', earliest)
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
  return verdicts, count - done, to_release
end
