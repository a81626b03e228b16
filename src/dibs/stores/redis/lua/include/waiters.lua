-- How a claim shares a limit between its waiters. docs/internals/scheduling.md has the rules.
--
-- A review has two parts. `review` opens the first waiter if there is room, and runs whenever the limit has been
-- woken. `finish` gives out the room that is left and sets the wake time, once the claim has nothing to take.
--#include turns
--#include wanted_lanes
--#include changes

-- The claim gives up once it has `passed` over BATCH_SIZE heads. `more` says that another could go further.
local waiters = on_demand({ passed = 0, more = false }, function(waiters)
  local opens_at = bucket.opens_at
  -- The claim's own search, the limits that are to be finished, and how many tasks may yet leave backlogs.
  local claim_search, reviewed, may_return = nil, {}, $BATCH_SIZE

  function waiters.begin(search)
    claim_search = search
    waiters.more = meta.review_at <= now and limits.wake_until(now, $BATCH_SIZE)
  end

  local function waits_here(group, key)
    return group.waits_at == key
  end

  local function is_closed_here(group, key)
    return group.waits_at == key and group.closed
  end

  -- The search of a limit's waiters. `limit.joined` lists those that have changed in memory. They are offered
  -- to it only when it is next used, which for a full limit may be never.
  local function search_of(limit)
    local search, key = limit.search, limit.key
    if not search then
      search = turns.search(limit.state, waits_here, key)
      limit.search = search
      if limit.state.open then
        turns.add_index(search, groups.waiters_prefix(key, false))
      end
      if limit.state.closed then
        turns.add_index(search, groups.waiters_prefix(key, true))
      end
    end
    return search
  end

  -- Shows the groups that have changed to the searches that they now belong in.
  local function offer_changes()
    local changed = groups.changed
    while changed[1] do
      local group = changed[#changed]
      local head = groups.head(group)
      -- Reading the head may have changed this group again, but no other.
      group.changed, changed[#changed] = false, nil
      if head and group.waits_at then
        local limit = limits.get(group.waits_at)
        local joined = limit.joined or { nil, nil }
        limit.joined, joined[#joined + 1] = joined, group
      end
      if head and not group.closed and wanted_lanes.has(group.lane) then
        turns.offer(claim_search, group)
      end
    end
  end

  -- The head's task, after it has left its group. One that is lost or unreadable is set aside.
  local function take_out(head)
    groups.take_head(head.group, 1)
    return take_from_group(head.id)
  end

  -- Cancels the head if it has expired, or moves it to a backlog. Returns whether it did either.
  local function remove_if_unfit(head)
    local group = head.group
    if head.expires_at and head.expires_at <= now then
      local task = take_out(head)
      if task then
        changes.expire(task)
        lines.advance()
      end
      return true
    end
    for n = 1, #group.limit_keys do
      local key = group.limit_keys[n]
      local state = limits.get(key).state
      local cost = cost_at(head, key)
      if bucket.exceeds_burst(state, cost) then
        local others = (state.open or 0) + (state.closed or 0) - (group.waits_at == key and 1 or 0)
        if others > 0 or opens_at(state, cost) > now then
          local task = take_out(head)
          if task then
            task.place, task.gate = 'backlog', key
            save(task)
          end
          return true
        end
      end
    end
    return false
  end

  -- Frees or moves a waiter that should block nobody at this limit. Returns whether it did.
  local function drop(limit, head)
    local group = head.group
    if not wanted_lanes.is_served(group.lane) then
      groups.set_state(group, false, false)
      return true
    elseif remove_if_unfit(head) then
      return true
    elseif group.limit_keys[2] then
      -- It moves only to a limit that opens later. Otherwise two full limits would pass it back and forth.
      local own = opens_at(limit.state, cost_at(head, limit.key))
      for _, key in ipairs(group.limit_keys) do
        if opens_at(limits.get(key).state, cost_at(head, key)) > own then
          groups.set_state(group, key, true)
          return true
        end
      end
    end
    return false
  end

  -- The head of the limit's waiter, if it has just one. That is usual for a tenant's limit, and needs no search.
  local function only_waiter(limit)
    local state, group = limit.state, limit.waiter
    if (state.open or 0) + (state.closed or 0) ~= 1 then
      return nil
    elseif not (group and group.waits_at == limit.key) then
      local prefix = groups.waiters_prefix(limit.key, state.closed)
      local entries = call('ZRANGEBYLEX', HEADS, '[' .. prefix, '(' .. prefix .. PREFIX_END, 'LIMIT', '0', '1')
      group = groups.indexed_as(entries, prefix)[1]
      limit.waiter = group
    end
    return group and group.waits_at == limit.key and group.head
  end

  local function first_found(search, limit)
    local joined = limit.joined
    for n = search.caught_up + 1, joined and #joined or 0 do
      turns.offer(search, joined[n])
      search.caught_up = n
    end
    return turns.first(search)
  end

  -- The head of the first waiter in the search, or with none, at the limit. It is nil if there is no waiter, or if
  -- the claim has given up.
  local function first_in(search, limit)
    while waiters.passed < $BATCH_SIZE do
      if groups.changed[1] then
        offer_changes()
      end
      local head = not search and only_waiter(limit) or first_found(search or search_of(limit), limit)
      if not head or not drop(limit, head) then
        return head
      end
      waiters.passed = waiters.passed + 1
    end
  end

  -- While a limit has no free slot, it does not matter who is first, so this does not look.
  local function first_waiter(limit)
    local state = limit.state
    return (state.open or state.closed) and bucket.has_slot(state) and first_in(nil, limit)
  end

  -- Returns to their groups the tasks that fit the burst again, or else one for a bucket that is full.
  local function empty_backlog(limit, has_waiter)
    local state = limit.state
    local burst = state.rule[$RULE_RATE] ~= 0 and state.rule[$RULE_BURST] or NONE
    local members = backlog.members(limit.key, may_return, burst)
    if not members[1] and not has_waiter and opens_at(state, burst) == now then
      members = backlog.members(limit.key, min(1, may_return))
    end
    may_return = may_return - #members
    for _, member in ipairs(members) do
      local head = groups.parse(nil, member, 1)
      local task = find(head.id)
      if task then
        transitions.schedule(task)
      else
        backlog.remove(limit.key, member, head.cost, head.permit_cost)
        report_damaged(head.id)
      end
    end
    lines.advance()
  end

  local function review(limit)
    local first = first_waiter(limit)
    if limit.state.backlog and not limit.backlog_seen then
      limit.backlog_seen = true
      empty_backlog(limit, first)
    end
    if first and first.group.closed and opens_at(limit.state, cost_at(first, limit.key)) == now then
      groups.set_state(first.group, limit.key, false)
    end
    local served = limit.served
    if served and served.waits_at == limit.key and first and not wanted_lanes.has(first.group.lane) then
      -- It may start beside a first waiter that is for other workers.
      groups.set_state(served, limit.key, false)
    end
    limit.woken, limit.served = false, false
    if not limit.reviewed then
      limit.reviewed, reviewed[#reviewed + 1] = true, limit
    end
  end

  -- Reviews the limits that have been woken, and brings the claim's search up to date.
  function waiters.review_woken()
    local woken, n = limits.woken, 1
    repeat
      if groups.changed[1] then
        offer_changes()
      end
      local limit = waiters.passed < $BATCH_SIZE and woken[n]
      if limit then
        review(limit)
      end
      n = n + 1
    until not limit
    for at = 1, #woken do
      woken[at] = nil
    end
  end

  -- Opens closed waiters in turn, for the room that an open first waiter leaves. Returns when there will be
  -- room for the next.
  local function open_others(limit, first)
    local key, first_cost = limit.key, cost_at(first, limit.key)
    local state = bucket.after(limit.state, first_cost)
    if not bucket.has_slot(state) then
      return NONE
    end
    local owner = { cursors = {} }
    for n, cursor in ipairs(limit.state.cursors or {}) do
      owner.cursors[n] = { unpack(cursor) }
    end
    local search = turns.search(owner, is_closed_here, key)
    rotation.after_start(owner, first)
    turns.add_index(search, groups.waiters_prefix(key, true))
    for _ = 1, $BATCH_SIZE do
      local head = first_in(search, limit)
      local cost = head and cost_at(head, key)
      local at = head and opens_at(state, cost) or NONE
      if at > now then
        return head and not bucket.exceeds_burst(state, first_cost + cost) and at or NONE
      end
      groups.set_state(head.group, key, false)
      bucket.spend(state, cost)
      rotation.after_start(owner, head)
    end
    return now
  end

  -- Gives out the room that is left at a limit, and returns its next wake time.
  local function finish(limit)
    local state, first, at = limit.state, first_waiter(limit), NONE
    if first then
      at = opens_at(state, cost_at(first, limit.key))
      if at == now then
        if first.group.closed then
          groups.set_state(first.group, limit.key, false)
        end
        at = state.closed and open_others(limit, first) or NONE
      end
      -- The first waiter's workers may go away, and then it must not hold back the others for long.
      if state.backlog or (state.open or 0) + (state.closed or 0) > 1 then
        at = min(at, now + $ASKED_LATELY)
      end
    elseif state.backlog then
      at = opens_at(state, state.rule[$RULE_BURST])
    end
    return state.backlog and may_return == 0 and now or at
  end

  -- Finishes the reviews. The limits that it does not reach stay woken, for the next claim.
  function waiters.finish_reviews()
    while reviewed[1] and waiters.passed < $BATCH_SIZE do
      local limit = table.remove(reviewed)
      -- What this does to the limit's own waiters must not wake it again.
      limit.woken = true
      local at = finish(limit)
      limit.woken, limit.reviewed = false, false
      limit.state.review_at = waiters.passed >= $BATCH_SIZE and now or at ~= NONE and at or nil
      waiters.more = waiters.more or at == now
      limits.save(limit)
      waiters.review_woken()
    end
  end

  -- Whether the limit lets the head start, and whether it does so out of turn.
  local function agrees(limit, head)
    local state, cost = limit.state, cost_at(head, limit.key)
    if opens_at(state, cost) > now then
      return false
    end
    local first = first_waiter(limit)
    if not first or first == head or not turns.goes_before(state, first, head) then
      return true
    end
    return not wanted_lanes.has(first.group.lane)
      and opens_at(bucket.after(state, cost_at(first, limit.key)), cost) == now, true
  end

  -- Takes from all of the head's limits and returns true, or else puts the head or its group aside.
  function waiters.admit(head)
    local group, out_of_turn = head.group, nil
    local keys = group.limit_keys
    if remove_if_unfit(head) then
      return false
    end
    for n = 1, #keys do
      local agreed, overtakes = agrees(limits.get(keys[n]), head)
      -- Looking for the first waiter may have moved this group, or used up what the claim may pass over.
      if group.head ~= head or group.closed or waiters.passed >= $BATCH_SIZE then
        return false
      elseif not agreed then
        groups.set_state(group, keys[n], true)
        return false
      elseif overtakes then
        out_of_turn = out_of_turn or {}
        out_of_turn[n] = true
      end
    end
    for n = 1, #keys do
      local limit = limits.edit(keys[n])
      bucket.spend(limit.state, cost_at(head, keys[n]))
      if not (out_of_turn and out_of_turn[n]) then
        rotation.after_start(limit.state, head)
      end
      limits.wake(limit)
      -- A waiter that has had its turn would now be refused. Closing it at once saves finding it again.
      if group.waits_at == limit.key and (limit.state.closed or not bucket.has_slot(limit.state)) then
        groups.set_state(group, limit.key, true)
        limit.served = group
      end
    end
    return true
  end
end)
