--#include attempts
-- The usual outcome: the first claim of a plain task completes, and nothing depends on it.
-- It writes what settle.lua would, without a table for each task.

-- Beyond this, the sum of a batch's durations could pass what a Lua number holds exactly.
local LONGEST = 2 ^ 53 / CHUNK

-- Whether a task has no rare field, or just a digest.
local function is_plain(rare)
  return rare == '' or string.sub(rare, 1, 8) == '\129\166digest'
end

local function add_tally(lane, what, amount)
  redis.pcall('HINCRBY', NS .. 'tallies:' .. lane, what, format('%d', amount))
end

-- The verdicts by position, with gaps for the outcomes that it left, and whether it left none.
local function settle_plain(outcomes)
  local count, verdicts, ids = #outcomes, {}, {}
  if count == 0 or count > CHUNK then
    return verdicts, count == 0
  end
  for n = 1, count do
    ids[n] = outcomes[n][1]
  end
  local found, fanout = call('HMGET', TASKS, unpack(ids)), call('HMGET', NS .. 'fanout', unpack(ids))
  local states, results, leased, final, by_lane, seen = {}, {}, {}, {}, {}, {}
  local done, earliest, last_wake, score = 0, NONE, nil, nil
  for n = 1, count do
    local outcome, id = outcomes[n], ids[n]
    if found[n] and outcome[3] and not (outcome[4] or fanout[n] or seen[id]) then
      local intact, _, place, key, worker, token, rare, priority, attempts, claims, seq, run_at, created_at, _,
        started_at, _, most, fence, lease, keep, origin = pcall(sunpack, LAYOUT, found[n])
      if intact and place == 'leased' and token == outcome[2] and claims == 1 and is_plain(rare)
        and now - started_at < LONGEST then
        local took = now > started_at and now - started_at or 0
        local wake_at, waker = now + (keep ~= NONE and keep or $KEEP_COMPLETED), spack(WAKER, seq, id)
        if wake_at ~= last_wake then
          last_wake, score, earliest = wake_at, format('%d', wake_at), min(earliest, wake_at)
        end
        done = done + 1
        local a, b = 2 * done - 1, 2 * done
        states[a], results[a], final[a] = id, id, score
        states[b] = spack(
          LAYOUT, 'completed', 'final', #key, key, #worker, worker, #token, token, #rare, rare, priority,
          attempts, claims, seq, run_at, created_at, wake_at, started_at, now, most, fence, lease, keep, origin
        )
        results[b], final[b], leased[done], verdicts[n] = outcome[3], waker, waker, 'ok'

        local lane = by_lane[key]
        if not lane then
          lane = { count = 0, took = 0, running = {}, completed = {}, buckets = {} }
          by_lane[key] = lane
        end
        local at, bucket = lane.count + 1, bucket_of(took)
        lane.count, lane.took, lane.running[at] = at, lane.took + took, id
        lane.completed[2 * at - 1] = format('%d', seq)
        lane.completed[2 * at] = id
        lane.buckets[bucket] = (lane.buckets[bucket] or 0) + 1
      end
    end
    seen[id] = true
  end
  if done == 0 then
    return verdicts, false
  end

  call('HSET', TASKS, unpack(states))
  call('HSET', NS .. 'result', unpack(results))
  call('ZREM', NS .. 'wake:leased', unpack(leased))
  call('ZADD', NS .. 'wake:final', unpack(final))
  for key, lane in pairs(by_lane) do
    call('ZREM', NS .. 'is:running:' .. key, unpack(lane.running))
    call('ZADD', NS .. 'is:completed:' .. key, unpack(lane.completed))
    add_tally(key, 'completed', lane.count)
    add_tally(key, 'run_time', lane.took)
    for bucket, amount in pairs(lane.buckets) do
      add_tally(key, format('run_le_%d', bucket), amount)
    end
  end
  meta.calm, meta.next = min(meta.calm, earliest), min(meta.next, earliest)
  return verdicts, done == count
end
