--#include plain_settle
--#include unpair
-- The usual claim: a new demand, nothing paused, and the best tasks of a few lanes are fresh.
-- It does what claim.lua would, without a table for each task.

-- Returns the Jobs as pieces; or nil, having claimed nothing, if this is not such a claim.
local claim_plain
do
  -- Each lane is read as far as the whole demand, which costs too much when they are many.
  local MOST_LANES = 4
  -- No parents, not suspect, no limits, and a cost of 1.
  local REST = '\144\194\195\1'

  local function open_lanes(claim_request)
    local keys, open = call('SMEMBERS', NS .. 'active'), {}
    for n = 1, #keys do
      local key = keys[n]
      local queue, name = unpair(key)
      if wants(claim_request, queue, name) then
        if #open == MOST_LANES then
          return nil
        end
        local stamp = claim_request.names and claim_request.names[name] or 0
        open[#open + 1] = {
          key = key, ready = NS .. 'ready:' .. key, names = pack(name, queue), page = false,
          stamp = stamp ~= 0 and stamp or NONE, terms = false, count = 0, waited = 0,
        }
      end
    end
    return open
  end

  -- The best members of several lanes, and the lane of each.
  local function merge(open, room)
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

    local members, owners, last = {}, {}, format('%d', room - 1)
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
      members[n], owners[n] = winner.page[winner.head.at], winner
      look(winner, winner.head.at + 2)
    end
    return members, owners
  end

  -- The payloads of the first tasks, until they reach `bytes_left`. Pages start small, so that little is
  -- read in vain when payloads are large.
  local function read_payloads(ids, count, bytes_left)
    local payloads, done = slots(), 0
    while done < count do
      local page = call('HMGET', NS .. 'payload', unpack(ids, done + 1, min(count, done + min(done + 4, 64))))
      for n = 1, #page do
        local payload = page[n] or ''
        done, bytes_left = done + 1, bytes_left - #payload
        payloads[done] = payload
        if bytes_left <= 0 then
          return payloads, done
        end
      end
    end
    return payloads, done
  end

  -- Also returns the ids.
  local function take(claim_request, members, owners, only)
    local count, ids, states, leased, sub = #members, slots(), slots(), slots(), string.sub
    for n = 1, count do
      ids[n] = sub(members[n], 18)
    end
    local found, byte = call('HMGET', TASKS, unpack(ids, 1, count)), string.byte
    -- Before the payloads are read, which may be large, and which the general claim would read again.
    for n = 1, count do
      if byte(found[n] or '') ~= FRESH then
        return nil
      end
    end
    local jobs, fitting = read_payloads(ids, count, claim_request.max_bytes)
    if fitting < count then
      count, ids = fitting, { unpack(ids, 1, fitting) }
    end
    local tokens, worker, lease, first_fence = claim_request.tokens, claim_request.worker, claim_request.lease, next_fence()
    local score, specs, tail, last_most = format('%d', now + lease), nil, nil, nil
    for n = 1, count do
      local id, token, fence, lane = ids[n], tokens[n], first_fence + n - 1, owners and owners[n] or only
      local intact, _, _, run_at, most, _, has_spec = pcall(sunpack, BASE_START, found[n])
      if not intact or now - run_at >= LONGEST then
        return nil
      end
      lane.terms = lane.terms
        or spack(TERMS, 'running', 'leased', #worker, worker, 1, 1, now + lease, now, NONE, lease, lane.stamp)
      local a, b = 2 * n - 1, 2 * n
      states[a], leased[a] = id, score
      states[b] = spack(PROOF, FIRST_RUN, fence, #token, token) .. lane.terms .. found[n]
      leased[b] = sub(members[n], 10)
      lane.count, lane.waited = lane.count + 1, lane.waited + (now > run_at and now - run_at or 0)

      most = most ~= NONE and most or lane.stamp
      if has_spec == 1 then
        specs = specs or call('HMGET', NS .. 'spec', unpack(ids, 1, count))
        tail, last_most = job_tail(specs[n] or '', 1, most, REST), nil
      elseif most ~= last_most then
        tail, last_most = job_tail('', 1, most, REST), most
      end
      jobs[n] = job_piece(id, token, fence, lane.names, jobs[n], tail)
    end
    call('HSET', TASKS, unpack(states, 1, 2 * count))
    call('ZADD', NS .. 'wake:leased', unpack(leased, 1, 2 * count))
    meta.fence = first_fence + count - 1
    return jobs, ids
  end

  function claim_plain(claim_request)
    local room, key = #claim_request.tokens, 'claim:' .. claim_request.requester
    if room > CHUNK or claim_request.full or claim_request.again then
      return nil
    elseif room == 0 then
      return {}
    end
    local receipt = call('HGET', RECEIPTS, key)
    if receipt and select(2, cmsgpack.unpack_one(receipt)) >= claim_request.turn then
      return nil
    end
    local open = open_lanes(claim_request)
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
      jobs, ids = take(claim_request, members, owners, open[1])
      if not jobs then
        return nil
      end
      call('HSET', RECEIPTS, key, pack(claim_request.turn, ids))
      call('ZADD', NS .. 'wake:receipts', format('%d', now + $RESEND_WINDOW), key)
      meta.calm = min(meta.calm, now + $RESEND_WINDOW)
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
