-- The fast claim, for a first try with nothing paused and no limit to review. It applies when few groups are
-- open, those that the claim wants have no fair key and no limits, and their best tasks are plain and NEW.
-- It does what claim.lua would, without loading the general code.
--#include heads
--#include leases
--#include subscriptions
--#include on_demand
--#include unpair

local fast_claim = on_demand({}, function(fast_claim)
  -- Each wanted group is read for as many tasks as were asked for, which costs too much with many.
  local MAX_OPEN, MAX_WANTED = 8, 4
  local sub = string.sub

  -- The open groups that the claim wants, also by lane. Nil if the general claim is needed.
  local function wanted_groups(subscription)
    -- One more than MAX_OPEN is read, to tell whether there are others.
    local open, wanted = call('ZRANGEBYLEX', HEADS, '[o', '(p', 'LIMIT', '0', '9'), small_array()
    if #open > MAX_OPEN then
      return nil
    elseif not open[1] then
      return wanted
    end
    for n = 1, #open do
      local entry = open[n]
      local id = sub(entry, select(-1, sunpack(READY_MEMBER, entry, #OPEN + TURN_SIZE + 1)))
      local lane, keys = unpair(id)
      local queue, name = unpair(lane)
      open[n] = {
        id = id, entry = entry, lane = keys == '' and lane, queue = queue, name = name, default_attempts = false,
        members = false, taken = 0,
      }
    end
    for n, attempts in ipairs(subscriptions.match(subscription, open)) do
      local group = open[n]
      if attempts then
        if not group.lane or #wanted == MAX_WANTED then
          return nil
        end
        wanted[#wanted + 1], wanted[group.lane], group.default_attempts = group, group, attempts
      end
    end
    return wanted
  end

  -- The best `room` members of several groups.
  local function merge(wanted, room)
    local members, at, ranks, times, seqs, _ = {}, {}, {}, {}, {}, nil
    local function advance(n)
      at[n] = (at[n] or 0) + 1
      local member = wanted[n].members[at[n]]
      if member then
        ranks[n], _, times[n], seqs[n] = sunpack('>I4Bi8I7', member)
      else
        ranks[n] = NONE
      end
    end
    for n = 1, #wanted do
      advance(n)
    end
    for count = 1, room do
      local best = 1
      for n = 2, #wanted do
        if ranks[n] < ranks[best] or (ranks[n] == ranks[best] and ranks[n] ~= NONE
          and (times[n] < times[best] or (times[n] == times[best] and seqs[n] < seqs[best]))) then
          best = n
        end
      end
      if ranks[best] == NONE then
        break
      end
      members[count] = wanted[best].members[at[best]]
      advance(best)
    end
    return members
  end

  -- Takes the leased tasks out of their group, and indexes its next head.
  local function remove_taken(group)
    local prefix, next_head = lane_prefix(false, group.queue, group.name), group.members[group.taken + 1]
    call('ZREMRANGEBYRANK', NS .. 'group:' .. group.id, '0', format('%d', group.taken - 1))
    if next_head then
      local entry = head_entry(next_head, 0, group.id)
      call('ZADD', HEADS, '0', OPEN .. entry, '0', prefix .. entry)
    end
    call('ZREM', HEADS, group.entry, prefix .. sub(group.entry, #OPEN + 1))
  end

  -- Cuts the packed tasks down to those that fit in `bytes_left`. False if one needs the general claim.
  -- It raises an error if one is missing or unreadable.
  local function keep_fitting(found, bytes_left)
    for n = 1, #found do
      if bytes_left <= 0 and n > 1 then
        found[n] = nil
      else
        local form, payload_size, plain = sunpack('<BI4B', found[n])
        if form ~= NEW or plain ~= 1 then
          return false
        end
        bytes_left = bytes_left - payload_size
      end
    end
    return true
  end

  -- A cursor stands still only while it is at the tasks with no fair key.
  local function moves_a_cursor(cursors, first, last)
    for _, cursor in ipairs(cursors) do
      if cursor[3] ~= 0 and cursor[1] >= sunpack('>I4', first) and cursor[1] <= sunpack('>I4', last) then
        return true
      end
    end
  end

  -- Returns packed Jobs, or nil, with nothing claimed, if the general claim is needed.
  function fast_claim.serve(request)
    local room, receipt_key = #request.tokens, 'claim:' .. request.requester
    if room == 0 or room > CHUNK or request.full or request.is_repeat or meta.review_at <= now then
      return nil
    end
    local receipt = call('HGET', RECEIPTS, receipt_key)
    if receipt and select(2, cmsgpack.unpack_one(receipt)) >= request.turn then
      return nil
    end
    local wanted = wanted_groups(request.subscription)
    if not (wanted and wanted[1]) then
      return wanted
    end
    for n = 1, #wanted do
      -- One more is read, to be the group's next head.
      wanted[n].members = call('ZRANGE', NS .. 'group:' .. wanted[n].id, '0', format('%d', room))
    end
    local members = wanted[2] and merge(wanted, room) or wanted[1].members
    local cursors = request.subscription.state.cursors
    local ids, count = small_array(), min(room, #members)
    if count == 0 or (cursors and moves_a_cursor(cursors, members[1], members[count])) then
      return nil
    end
    -- This gives no task's id for a member that has TERMS, and so leaves that task to the general claim.
    for n = 1, count do
      ids[n] = sub(members[n], READY_ID_AT)
    end
    local found = call('HMGET', TASKS, unpack(ids, 1, count))
    local readable, all_new = pcall(keep_fitting, found, request.max_bytes)
    if not (readable and all_new) then
      return nil
    end
    local jobs, leased = lease_tasks(request, ids, found, 0, wanted)
    if not jobs then
      return nil
    end
    for n = 1, #wanted do
      if wanted[n].taken > 0 then
        remove_taken(wanted[n])
      end
    end
    call('HSET', RECEIPTS, receipt_key, pack(request.turn, leased))
    wake_by('receipts', now + $RESEND_WINDOW)
    call('ZADD', NS .. 'wake:receipts', format('%d', now + $RESEND_WINDOW), receipt_key)
    return jobs
  end
end)
