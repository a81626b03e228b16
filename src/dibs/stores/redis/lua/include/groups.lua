-- Groups of ready tasks, and the indexes of their heads (see heads.lua and docs/internals/scheduling.md).
--
-- A script holds one table for each group that it meets, which it changes in memory. `commit` then moves each
-- changed group in the indexes once, by comparing `head`, `waits_at` and `closed` with their `was_` copies.
-- A head is a READY_MEMBER as a table, and is false while a group is empty.
--#include heads
--#include lanes
--#include limits

-- What a task costs at one of its limits.
local function cost_at(head, key)
  for n = 1, head.permit_cost and #head.permit_keys or 0 do
    if head.group.limit_keys[string.byte(head.permit_keys, n)] == key then
      return head.permit_cost
    end
  end
  return head.cost
end

-- Whether head `a` is to be claimed before `b`, if they have one fair key. This compares their numbers and not
-- their members, because Lua compares strings by the server's locale.
local function precedes(a, b)
  if a.rank ~= b.rank then
    return a.rank < b.rank
  elseif a.run_at ~= b.run_at then
    return a.run_at < b.run_at
  end
  return a.seq < b.seq
end

-- `changed` has the groups whose head or state has changed since a claim last looked.
local groups = on_demand({ changed = {}, any_changed = false }, function(groups)
  local WAITERS, NO_KEYS, sub = NS .. 'waiters', {}, string.sub
  local known, dirty = {}, {}

  local function bytes_before(a, b)
    local at = 1
    while at <= #a and string.byte(a, at) == string.byte(b, at) do
      at = at + 1
    end
    return (string.byte(a, at) or -1) < (string.byte(b, at) or -1)
  end

  -- This is the one place that says which limits must agree before a task starts. It returns their keys in order.
  local function limit_keys(task)
    local keys, own, permit = { nil }, task.limits or NO_KEYS, task.wanted and task.wanted[$PERMIT_LIMITS] or NO_KEYS
    for n = 1, #own + #permit do
      keys[n] = (own[n] or permit[n - #own])[$RULE_KEY]
    end
    if keys[2] then
      table.sort(keys, bytes_before)
    end
    return keys
  end

  function groups.id_of(task)
    local lane, text = task.lane, ''
    if not (task.fair or (task.limits and task.limits[1]) or task.wanted) then
      lane.group_id = lane.group_id or pair(lane.key, '')
      return lane.group_id
    end
    for _, key in ipairs(limit_keys(task)) do
      text = text .. pair(key, '')
    end
    return pair(lane.key, pair(task.fair or '', text))
  end

  -- The end of the TERMS of a task that wants a permit.
  local function permit_terms(task)
    local terms, places = spack('>d', task.wanted[$PERMIT_COST]), {}
    for n, key in ipairs(limit_keys(task)) do
      places[key] = n
    end
    for _, rule in ipairs(task.wanted[$PERMIT_LIMITS]) do
      terms = terms .. string.char(places[rule[$RULE_KEY]])
    end
    return terms
  end

  function groups.member(task, run_at, expires_at)
    local terms = (expires_at or task.cost ~= 1 or task.wanted) and spack(TERMS, task.cost, expires_at or NONE) or ''
    if task.wanted then
      terms = terms .. permit_terms(task)
    end
    return spack(
      READY_MEMBER, TOP_RANK - task.priority, run_at < 0 and 0 or 1, run_at, task.seq, task.payload_size,
      #terms, terms, #task.id, task.id
    )
  end

  -- The head for the READY_MEMBER that starts at `at`, and the index of the byte after it.
  local function parse(group, text, at)
    local rank, _, run_at, seq, size, terms, id, after = sunpack(READY_MEMBER, text, at)
    local head = {
      rank = rank, run_at = run_at, seq = seq, size = size, id = id, cost = 1, group = group,
      member = at == 1 and text or sub(text, at, after - 1),
    }
    if terms ~= '' then
      local permit_at
      head.cost, head.expires_at, permit_at = sunpack(TERMS, terms)
      if permit_at < #terms then
        head.permit_cost, head.permit_keys = sunpack('>d', terms, permit_at), sub(terms, permit_at + 8)
      end
    end
    return head, after
  end
  groups.parse = parse

  local function remember(id, hash, head)
    local lane, rest = unpair(id)
    local fair, keys = '', NO_KEYS
    if rest ~= '' then
      fair, rest = unpair(rest)
      keys = rest ~= '' and { nil } or keys
    end
    while rest ~= '' do
      keys[#keys + 1], rest = unpair(rest)
    end
    -- A claim has taken the first `taken` of `members`, which are the first that it has read.
    local group = {
      id = id, key = NS .. 'group:' .. id, lane = lanes[lane], fair = fair, hash = hash, limit_keys = keys,
      head = head, was_head = head, waits_at = false, was_waits_at = false, closed = false, was_closed = false,
      members = false, taken = 0, changed = false, dirty = false,
    }
    known[id] = group
    if head then
      head.group = group
    end
    return group
  end

  local function set_stored_state(group, stored)
    if stored then
      group.waits_at, group.closed = sub(stored, 2), sub(stored, 1, 1) == 'c'
      group.was_waits_at, group.was_closed = group.waits_at, group.closed
    end
  end

  function groups.of(task)
    local id = groups.id_of(task)
    if not known[id] then
      local first = call('ZRANGE', NS .. 'group:' .. id, '0', '0')[1]
      local group = remember(id, task.fair_hash or 0, first and parse(nil, first, 1) or false)
      set_stored_state(group, first and group.limit_keys[1] and call('HGET', WAITERS, id))
    end
    return known[id]
  end

  -- The groups of some members of `heads` that have this prefix.
  function groups.indexed_as(entries, prefix)
    local found, limited, at = { nil }, {}, #prefix + TURN_SIZE + 1
    -- The prefix of an index of waiters says what the hash `waiters` would.
    local waits_at, state
    if sub(prefix, 1, 1) == 'w' then
      waits_at, state = unpair(sub(prefix, 2))
    end
    for n = 1, #entries do
      local entry = entries[n]
      local head, after = parse(nil, entry, at)
      local id = sub(entry, after)
      local group = known[id]
      if not group then
        group = remember(id, sunpack('>I6', entry, at - 6), head)
        if waits_at then
          set_stored_state(group, state .. waits_at)
        elseif group.limit_keys[1] then
          limited[#limited + 1] = id
        end
      end
      found[n] = group
    end
    local stored = limited[1] and fetch(WAITERS, limited)
    for n = 1, #limited do
      set_stored_state(known[limited[n]], stored[n])
    end
    return found
  end

  -- A member of `heads` from one of the indexes by lane, after its prefix.
  function groups.without_lane_prefix(entry)
    return (select(2, unpair(select(2, unpair(string.sub(entry, 2))))))
  end

  function groups.waiters_prefix(key, closed)
    return 'w' .. pair(key, closed and 'c' or 'o')
  end

  local function note_change(group)
    if not group.changed then
      group.changed, groups.changed[#groups.changed + 1] = true, group
    end
    if not group.dirty then
      group.dirty, groups.any_changed, dirty[#dirty + 1] = true, true, group
    end
    if group.waits_at then
      limits.wake(limits.get(group.waits_at))
    end
  end

  -- Makes the group a waiter at the limit with this key, or frees it if the key is false.
  function groups.set_state(group, waits_at, closed)
    if group.waits_at then
      limits.count(limits.get(group.waits_at), group.closed and 'closed' or 'open', -1)
      if group.waits_at ~= waits_at then
        note_change(group)
      end
    end
    group.waits_at, group.closed = waits_at, closed
    if waits_at then
      local limit = limits.get(waits_at)
      limit.waiter = group
      limits.count(limit, closed and 'closed' or 'open', 1)
      note_change(group)
    end
  end

  local function remove_taken(group)
    if group.taken > 0 then
      call('ZREMRANGEBYRANK', group.key, '0', scores[group.taken - 1])
    end
    group.members, group.taken = false, 0
  end

  local function set_head(group, member)
    group.head = member and parse(group, member, 1) or false
    if not member and group.waits_at then
      groups.set_state(group, false, false)
    end
  end

  -- The head is nil from its removal until this reads the next, so that removing many tasks takes one read.
  function groups.head(group)
    if group.head == nil then
      set_head(group, run('ZRANGE', group.key, '0', '0')[1])
    end
    return group.head
  end

  function groups.add(group, task)
    local member, head = groups.member(task, task.run_at, task.wake_at), group.head
    if group.members then
      remove_taken(group)
    end
    write('ZADD', group.key, '0', member)
    local rank = TOP_RANK - task.priority
    -- It is the head already only if a script has failed halfway, and that may not have indexed it.
    if head == false or (head and not precedes(head, { rank = rank, run_at = task.run_at, seq = task.seq })) then
      group.head = parse(group, member, 1)
      note_change(group)
    end
  end

  function groups.remove(group, member)
    remove_taken(group)
    write('ZREM', group.key, member)
    if group.head and group.head.member == member then
      group.head = nil
      note_change(group)
    end
  end

  -- Takes the head out of its group, for a claim that has room for `room` more tasks.
  function groups.take_head(group, room)
    local members, taken = group.members, group.taken
    if not members then
      members = run('ZRANGE', group.key, '0', '1')
      group.members = members
    elseif not members[taken + 2] then
      -- The pages grow, since a claim may take one task from each of many groups, or many from one.
      local last = taken + 1 + min(room, 4 * taken)
      for n, member in ipairs(call('ZRANGE', group.key, scores[taken + 1], scores[last])) do
        members[taken + 1 + n] = member
      end
    end
    -- They differ only if a script has failed halfway. The group's own order is then the true one.
    if members[taken + 1] == group.head.member then
      taken = taken + 1
    end
    group.taken = taken
    note_change(group)
    set_head(group, members[taken + 1])
  end

  -- The members of `heads` for a group with this head and state.
  local function entries(group, head, waits_at, closed)
    local lane, entry = group.lane, head_entry(head.member, group.hash, group.id)
    lane.prefix = lane.prefix or sub(lane_prefix(false, lane.queue, lane.name), 2)
    local as_waiter = waits_at and groups.waiters_prefix(waits_at, closed) .. entry
    if closed then
      return 'c' .. lane.prefix .. entry, as_waiter
    end
    return 'l' .. lane.prefix .. entry, OPEN .. entry, as_waiter
  end

  local function remove_entries(first, second, third)
    write('ZREM', HEADS, first, second)
    if third then
      write('ZREM', HEADS, third)
    end
  end

  local function add_entries(first, second, third)
    write('ZADD', HEADS, '0', first)
    write('ZADD', HEADS, '0', second)
    if third then
      write('ZADD', HEADS, '0', third)
    end
  end

  function deferred.groups()
    -- All removals come first, so that they and the additions are one command each.
    local emptied = small_array()
    for n = 1, #dirty do
      local group = dirty[n]
      -- A claim often empties many small groups, and one command deletes them all.
      if group.taken > 0 and group.head == false and #emptied < CHUNK then
        emptied[#emptied + 1], group.taken = group.key, 0
      end
      remove_taken(group)
      groups.head(group)
      if group.was_head then
        remove_entries(entries(group, group.was_head, group.was_waits_at, group.was_closed))
      end
      if group.was_waits_at and not group.waits_at then
        write('HDEL', WAITERS, group.id)
      end
    end
    if emptied[1] then
      call('DEL', unpack(emptied))
    end
    for n = 1, #dirty do
      local group = dirty[n]
      local head, waits_at, closed = group.head, group.waits_at, group.closed
      if head then
        add_entries(entries(group, head, waits_at, closed))
        meta.notify = meta.notify or (group.was_closed and not closed)
      end
      if waits_at and (waits_at ~= group.was_waits_at or closed ~= group.was_closed) then
        write('HSET', WAITERS, group.id, (closed and 'c' or 'o') .. waits_at)
      end
      group.was_head, group.was_waits_at, group.was_closed = head, waits_at, closed
      group.dirty, dirty[n] = false, nil
    end
  end
end)
