-- The fast claim, for a first try with nothing paused and no limit to review. It applies when the claim wants
-- only one of a few groups, that group has no fair key and no limits, and its best tasks are plain and NEW.
-- It does what claim.lua would, without loading the general code.
--#include heads
--#include leases
--#include subscriptions
--#include unpair

-- Returns packed Jobs, or nil, with nothing claimed, if the general claim is needed.
local fast_claim
do
  local MAX_GROUPS = 8

  -- The lane of the only group that is wanted, false if none is, or nil if the general claim is needed.
  local function only_lane(subscription)
    local open = call('ZRANGEBYLEX', HEADS, '[o', '(p', 'LIMIT', '0', MAX_GROUPS + 1)
    if #open > MAX_GROUPS then
      return nil
    end
    for n = 1, #open do
      local entry = open[n]
      local id = string.sub(entry, select(-1, sunpack(READY_MEMBER, entry, #OPEN + TURN_SIZE + 1)))
      local key, keys = unpair(id)
      local queue, name = unpair(key)
      open[n] = { queue = queue, name = name, group = id, entry = entry, has_keys = keys ~= '' }
    end
    local only = false
    for n, attempts in ipairs(subscriptions.match(subscription, open)) do
      if attempts then
        if only or open[n].has_keys then
          return nil
        end
        only, open[n].default_attempts = open[n], attempts
      end
    end
    return only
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

  function fast_claim(request)
    local room, receipt_key = #request.tokens, 'claim:' .. request.requester
    if room == 0 or room > CHUNK or request.full or request.is_repeat or meta.review_at <= now then
      return nil
    end
    local receipt = call('HGET', RECEIPTS, receipt_key)
    if receipt and select(2, cmsgpack.unpack_one(receipt)) >= request.turn then
      return nil
    end
    local lane = only_lane(request.subscription)
    if not lane then
      return lane == false and {} or nil
    end
    -- One more is read, to be the group's next head.
    local group, cursors = NS .. 'group:' .. lane.group, request.subscription.state.cursors
    local members = call('ZRANGE', group, '0', format('%d', room))
    local ids, count, sub = small_array(), min(room, #members), string.sub
    if count == 0 or (cursors and moves_a_cursor(cursors, members[1], members[count])) then
      return nil
    end
    -- This gives no task's id for a member that has TERMS, and so leaves that task to the general claim.
    for n = 1, count do
      ids[n] = sub(members[n], READY_ID_AT)
    end
    local found = call('HMGET', TASKS, unpack(ids, 1, count))
    local readable, all_new = pcall(keep_fitting, found, request.max_bytes)
    local jobs, leased
    if readable and all_new then
      jobs, leased = lease_tasks(request, ids, found, 0, function()
        return lane
      end)
    end
    if not jobs then
      return nil
    end

    local prefix, next_head = lane_prefix(false, lane.queue, lane.name), members[#jobs + 1]
    call('ZREMRANGEBYRANK', group, '0', format('%d', #jobs - 1))
    call('ZREM', HEADS, lane.entry, prefix .. sub(lane.entry, #OPEN + 1))
    if next_head then
      local entry = head_entry(next_head, 0, lane.group)
      call('ZADD', HEADS, '0', OPEN .. entry, '0', prefix .. entry)
    end
    call('HSET', RECEIPTS, receipt_key, pack(request.turn, leased))
    call('ZADD', NS .. 'wake:receipts', format('%d', now + $RESEND_WINDOW), receipt_key)
    meta.maintenance_at = min(meta.maintenance_at, now + $RESEND_WINDOW)
    return jobs
  end
end
