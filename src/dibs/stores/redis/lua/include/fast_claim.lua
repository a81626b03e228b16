-- The fast claim, for a first try with nothing paused, when the best tasks of a few lanes all have the form NEW.
-- It does what claim.lua would, without making a table for each task.
--#include fast_settle
--#include unpair

-- Returns packed Jobs, or nil, with nothing claimed, if the general claim is needed.
local fast_claim
do
  -- Each lane is read for as many tasks as were asked for, which costs too much with many lanes.
  local MAX_LANES = 4
  -- The last fields of these Jobs: no parents, not suspect, no limits, and a cost of 1.
  local REST = pack({}, false, true, 1, nil, nil, nil)

  -- The active lanes that the request asks for, or nil if they are too many.
  local function open_lanes(request)
    local keys, open = call('SMEMBERS', NS .. 'active'), {}
    for n = 1, #keys do
      local key = keys[n]
      local queue, name = unpair(key)
      if wants(request, queue, name) then
        if #open == MAX_LANES then
          return nil
        end
        local default_attempts = request.names and request.names[name] or 0
        open[#open + 1] = {
          key = key, ready = NS .. 'ready:' .. key, names = pack(name, queue), page = false,
          default_attempts = default_attempts ~= 0 and default_attempts or NONE,
          attempt = false, count = 0, waited = 0,
        }
      end
    end
    return open
  end

  -- The best members of several lanes, and the lane of each.
  local function merge(open, room)
    -- Makes the task at this place of the page the lane's head: its score, due time and seq.
    local function set_head(lane, at)
      local member = lane.page[at]
      lane.head = member and { tonumber(lane.page[at + 1]), at = at, sunpack('>xi8i8', member) }
    end

    local function before(a, b)
      if a[1] ~= b[1] then
        return a[1] < b[1]
      end
      return a[2] < b[2] or (a[2] == b[2] and a[3] < b[3])
    end

    local members, owners, last = {}, {}, format('%d', room - 1)
    for _, lane in ipairs(open) do
      lane.page = call('ZRANGE', lane.ready, '0', last, 'WITHSCORES')
      set_head(lane, 1)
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
      members[n], owners[n] = winner.page[winner.head.at], winner
      set_head(winner, winner.head.at + 2)
    end
    return members, owners
  end

  -- How many of these packed tasks fit in `bytes_left`, or nil if one of them needs the general claim.
  -- It raises an error if one is missing or unreadable.
  local function count_fitting(found, bytes_left)
    for n = 1, #found do
      local form, payload_size = sunpack('<BI4', found[n])
      if form ~= NEW then
        return nil
      end
      bytes_left = bytes_left - payload_size
      if bytes_left <= 0 then
        return n
      end
    end
    return #found
  end

  -- Leases the tasks, and returns their packed Jobs and their ids. `owners` has each member's lane, unless
  -- they are all in the lane `only`. Returns nil, with nothing written, if the general claim is needed.
  local function take(request, members, owners, only)
    local ids, states, leased, sub = small_array(), small_array(), small_array(), string.sub
    for n = 1, #members do
      ids[n] = sub(members[n], READY_ID_AT)
    end
    local found = call('HMGET', TASKS, unpack(ids, 1, #members))
    local readable, count = pcall(count_fitting, found, request.max_bytes)
    if not (readable and count) then
      return nil
    elseif count < #members then
      ids = { unpack(ids, 1, count) }
    end
    -- Each payload is replaced by its Job below.
    local jobs = call('HMGET', NS .. 'payload', unpack(ids, 1, count))
    local tokens, worker, lease, first_fence = request.tokens, request.worker, request.lease, next_fence()
    local score, specs, suffix, last_max_attempts = format('%d', now + lease), nil, nil, nil
    for n = 1, count do
      local id, token, fence, lane = ids[n], tokens[n], first_fence + n - 1, owners and owners[n] or only
      local intact, _, _, _, run_at, max_attempts, _, has_spec = pcall(sunpack, BASE_START, found[n])
      if not intact or now - run_at >= MAX_DURATION then
        return nil
      end
      -- All the tasks that this claim takes from one lane share their ATTEMPT.
      lane.attempt = lane.attempt or spack(
        ATTEMPT, 'running', 'leased', #worker, worker, 1, 1, now + lease, now, NONE, lease, lane.default_attempts
      )
      -- Each array holds a command's arguments in pairs: field and value, or score and member.
      local a, b = 2 * n - 1, 2 * n
      states[a], leased[a] = id, score
      states[b] = spack(CLAIM, FIRST_RUN, fence, #token, token) .. lane.attempt .. found[n]
      leased[b] = sub(members[n], READY_SEQ_AT)
      lane.count, lane.waited = lane.count + 1, lane.waited + (now > run_at and now - run_at or 0)

      max_attempts = max_attempts ~= NONE and max_attempts or lane.default_attempts
      if has_spec == 1 then
        specs = specs or call('HMGET', NS .. 'spec', unpack(ids, 1, count))
        suffix, last_max_attempts = job_suffix(specs[n] or '', 1, max_attempts, REST), nil
      elseif max_attempts ~= last_max_attempts then
        suffix, last_max_attempts = job_suffix('', 1, max_attempts, REST), max_attempts
      end
      jobs[n] = job_piece(id, token, fence, lane.names, jobs[n] or '', suffix)
    end
    call('HSET', TASKS, unpack(states, 1, 2 * count))
    call('ZADD', NS .. 'wake:leased', unpack(leased, 1, 2 * count))
    meta.fence = first_fence + count - 1
    return jobs, ids
  end

  function fast_claim(request)
    local room, key = #request.tokens, 'claim:' .. request.requester
    if room > CHUNK or request.full or request.is_repeat then
      return nil
    elseif room == 0 then
      return {}
    end
    local receipt = call('HGET', RECEIPTS, key)
    if receipt and select(2, cmsgpack.unpack_one(receipt)) >= request.turn then
      return nil
    end
    local open = open_lanes(request)
    if not open or not open[1] then
      return open
    end
    local members, owners
    if open[2] then
      members, owners = merge(open, room)
    else
      members = call('ZRANGE', open[1].ready, '0', format('%d', room - 1))
      open[1].page = members
    end
    local jobs, ids = members, nil
    if members[1] then
      jobs, ids = take(request, members, owners, open[1])
      if not jobs then
        return nil
      end
      call('HSET', RECEIPTS, key, pack(request.turn, ids))
      call('ZADD', NS .. 'wake:receipts', format('%d', now + $RESEND_WINDOW), key)
      meta.maintenance_at = min(meta.maintenance_at, now + $RESEND_WINDOW)
    end
    for n = 1, #open do
      local lane = open[n]
      if lane.count > 0 then
        local tallies, amount = NS .. 'tallies:' .. lane.key, format('%d', lane.count)
        call('ZREMRANGEBYRANK', lane.ready, '0', format('%d', lane.count - 1))
        try_call('HINCRBY', tallies, 'running', amount)
        try_call('HINCRBY', tallies, 'started', amount)
        try_call('HINCRBY', tallies, 'wait_time', format('%d', lane.waited))
      elseif not lane.page[1] then
        call('SREM', NS .. 'active', lane.key)
      end
    end
    return jobs
  end
end
