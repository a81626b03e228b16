--#include plain_settle
--#include unpair
-- The usual claim: a new demand, nothing paused, and the best tasks of a few lanes are plain and queued.
-- It writes what claim.lua would, without a table for each task.

-- Returns the Jobs as pieces; or nil, having claimed nothing, if this is not such a claim.
local claim_plain
do
  -- Each lane is read as far as the whole demand, which costs too much when they are many.
  local MOST_LANES = 4
  -- No parents, not suspect, no limits, and a cost of 1.
  local REST = '\144\194\195\1'

  local function open_lanes(demand)
    local open = {}
    for _, key in ipairs(call('SMEMBERS', NS .. 'active')) do
      local queue, name = unpair(key)
      if wants(demand, queue, name) then
        if #open == MOST_LANES then
          return nil
        end
        local stamp = demand.names and demand.names[name] or 0
        open[#open + 1] = {
          key = key, ready = NS .. 'ready:' .. key, names = pack(name, queue), page = false, count = 0,
          stamp = stamp ~= 0 and stamp or NONE, waited = 0, queued = {}, running = {},
        }
      end
    end
    return open
  end

  -- Makes the task at this place of the page the lane's head: its score, due time and seq.
  local function look(lane, at)
    local member = lane.page[at]
    lane.head = member and { tonumber(lane.page[at + 1]), at = at, sunpack('>xi8i8', member) }
  end

  local function before(a, b)
    if a[1] ~= b[1] then
      return a[1] < b[1]
    end
    return a[2] < b[2] or (a[2] == b[2] and a[3] < b[3])
  end

  -- The ids of the best tasks; and the lane of each, unless there is only one.
  local function best(open, room)
    local ids, owners, last = {}, {}, format('%d', room - 1)
    if #open == 1 then
      local page, sub = call('ZRANGE', open[1].ready, '0', last), string.sub
      for n = 1, #page do
        page[n] = sub(page[n], 18)
      end
      return page, owners
    end
    for _, lane in ipairs(open) do
      lane.page = call('ZRANGE', lane.ready, '0', last, 'WITHSCORES')
      look(lane, 1)
    end
    for n = 1, room do
      local winner
      for at = 1, #open do
        if open[at].head and (not winner or before(open[at].head, winner.head)) then
          winner = open[at]
        end
      end
      if not winner then
        break
      end
      ids[n], owners[n] = string.sub(winner.page[winner.head.at], 18), winner
      look(winner, winner.head.at + 2)
    end
    return ids, owners
  end

  local function take(demand, ids, owners, only)
    local tokens, worker, lease = demand.tokens, demand.worker, demand.lease
    local found = call('HMGET', TASKS, unpack(ids))
    local states, leased, attempt, limit, fences = {}, {}, {}, {}, {}
    local wake_at, fence_before = now + lease, meta.fence
    local score = format('%d', wake_at)
    for n = 1, #ids do
      local id, token, lane = ids[n], tokens[n], owners[n] or only
      local intact, status, _, key, _, _, rare, priority, attempts, claims, seq, run_at, created_at, expiry, _,
        finished_at, most, _, _, keep, origin = pcall(sunpack, LAYOUT, found[n])
      if not (intact and status == 'queued' and expiry == NONE and is_plain(rare))
        or now - run_at >= LONGEST then
        meta.fence = fence_before
        return nil
      end
      local a, b, at, fence = 2 * n - 1, 2 * n, lane.count + 1, next_fence()
      most = most ~= NONE and most or lane.stamp
      states[a], leased[a], attempt[n], limit[n], fences[n] = id, score, attempts + 1, most, fence
      states[b] = spack(
        LAYOUT, 'running', 'leased', #key, key, #worker, worker, #token, token, #rare, rare, priority,
        attempts + 1, claims + 1, seq, run_at, created_at, wake_at, now, finished_at, most, fence, lease, keep,
        origin
      )
      leased[b] = spack(WAKER, seq, id)
      lane.count, lane.queued[at] = at, id
      lane.waited = lane.waited + (now > run_at and now - run_at or 0)
      lane.running[2 * at - 1] = format('%d', seq)
      lane.running[2 * at] = id
    end
    local jobs, specs = call('HMGET', NS .. 'payload', unpack(ids)), call('HMGET', NS .. 'spec', unpack(ids))
    for n = 1, #ids do
      local names = (owners[n] or only).names
      jobs[n] = job_piece(ids[n], tokens[n], fences[n], names, jobs[n], specs[n], attempt[n], limit[n], REST)
    end
    call('HSET', TASKS, unpack(states))
    call('ZADD', NS .. 'wake:leased', unpack(leased))
    return jobs
  end

  function claim_plain(demand)
    local room, key = #demand.tokens, 'claim:' .. demand.session
    if room > CHUNK or demand.full or demand.again then
      return nil
    elseif room == 0 then
      return {}
    end
    local receipt = call('HGET', RECEIPTS, key)
    if receipt and select(2, cmsgpack.unpack_one(receipt)) >= demand.turn then
      return nil
    end
    local open = open_lanes(demand)
    if not open then
      return nil
    end
    local ids, owners = best(open, room)
    local jobs = not ids[1] and {} or take(demand, ids, owners, open[1])
    if not jobs then
      return nil
    end
    for _, lane in ipairs(open) do
      if lane.count > 0 then
        call('ZREMRANGEBYRANK', lane.ready, '0', format('%d', lane.count - 1))
        call('ZREM', NS .. 'is:queued:' .. lane.key, unpack(lane.queued))
        call('ZADD', NS .. 'is:running:' .. lane.key, unpack(lane.running))
        add_tally(lane.key, 'started', lane.count)
        add_tally(lane.key, 'wait_time', lane.waited)
      end
      if #ids < room or (lane.page and not lane.page[1]) then
        call('SREM', NS .. 'active', lane.key)
      end
    end
    if ids[1] then
      call('HSET', RECEIPTS, key, pack(demand.turn, ids))
      call('ZADD', NS .. 'wake:receipts', format('%d', now + $RESEND_WINDOW), key)
      meta.calm = min(meta.calm, now + $RESEND_WINDOW)
    end
    return jobs
  end
end
