-- Concurrency slots, token buckets, and the backlogs of tasks that wait behind them. The arithmetic repeats that
-- of the token bucket in dibs.core, operation for operation, so that all stores round alike.
--#include tasks

local limits = {}
do
  local LIMIT_STATES = NS .. 'limit_states'
  -- The limits read so far by key, with false for one that does not exist; and those to be written.
  local limit_states, touched = {}, {}

  -- The tokens in the bucket now.
  local function level(state)
    local rule = state.rule
    return min(rule[$RULE_BURST], state.tokens + max(0, now - state.at) * rule[$RULE_RATE] / rule[$RULE_PER])
  end

  local function refilled_at(state, need)
    local rule, short = state.rule, need - level(state)
    if rule[$RULE_RATE] == 0 or short <= 1e-9 then
      return now
    end
    return now + math.ceil(min(short * rule[$RULE_PER] / rule[$RULE_RATE], 36500 * $DAY))
  end

  -- The time from which a task of this cost fits, or nil if it must wait for a slot.
  local function opens_at(state, cost)
    local rule = state.rule
    if rule[$RULE_CONCURRENCY] > 0 and state.used >= rule[$RULE_CONCURRENCY] then
      return nil
    end
    return max(state.held_until, refilled_at(state, min(cost, rule[$RULE_BURST])))
  end

  local function unbounded(key)
    return { key, 0, 0, $SECOND, 0 }
  end

  local function same(a, b)
    return a[$RULE_CONCURRENCY] == b[$RULE_CONCURRENCY] and a[$RULE_RATE] == b[$RULE_RATE]
      and a[$RULE_PER] == b[$RULE_PER] and a[$RULE_BURST] == b[$RULE_BURST]
  end

  function limits.find(key)
    if limit_states[key] == nil then
      local packed = call('HGET', LIMIT_STATES, key)
      limit_states[key] = packed and cmsgpack.unpack(packed)
    end
    return limit_states[key]
  end

  function limits.put(state)
    local key = state.rule[$RULE_KEY]
    limit_states[key], touched[key] = state, true
    return state
  end

  local function get(key)
    return limits.find(key)
      or { rule = unbounded(key), used = 0, tokens = 0, at = now, held_until = 0, users = 0 }
  end

  local function edit(key)
    return limits.put(get(key))
  end

  -- Has maintenance look at the limit no later than `at`. Returns whether that is sooner than before.
  local function wake_by(key, at)
    return run('ZADD', WAKE.limits, 'LT', 'CH', digits(at), key) > 0
  end

  -- Deletes a limit that nothing uses, as soon as it has nothing to remember.
  local function retire(state)
    if state.users ~= 0 or state.used ~= 0 then
      return
    end
    local key = state.rule[$RULE_KEY]
    local idle_at = max(state.held_until, refilled_at(state, state.rule[$RULE_BURST]))
    if idle_at <= now then
      limit_states[key], touched[key] = false, true
      write('ZREM', WAKE.limits, key)
    else
      wake_by(key, idle_at)
    end
  end

  local function best_at(place, key, lane)
    local index = gate_key(place, key, lane)
    local member = run('ZRANGE', index, '0', '0')[1]
    if member and not find(member_id(member)) then
      set_aside(member_id(member), index, member)
      return best_at(place, key, lane)
    end
    return member and tasks[member_id(member)]
  end

  -- Lets the best task behind this limit into its lane if there is room, and no other.
  function limits.refresh(key, lane)
    local head, best = best_at('ready', key, lane), best_at('backlog', key, lane)
    if head and (not best or precedes(head, best)) then
      best = head
    end
    if not best then
      return write('SREM', NS .. 'gated:' .. key, lane.key)
    end
    local opening = opens_at(get(key), best.cost)
    local admitted = opening == now and best or nil
    if head and head ~= admitted then
      head.place = 'backlog'
      save(head)
    end
    if admitted and admitted ~= head then
      admitted.place, meta.notify = 'ready', true
      save(admitted)
    end
    if opening and not admitted and wake_by(key, opening) then
      meta.notify = true
    end
  end

  local function reopen(key)
    for _, lane in ipairs(run('SMEMBERS', NS .. 'gated:' .. key)) do
      limits.refresh(key, lanes[lane])
    end
  end

  -- Counts the task as a user of its limits. With `define`, its rules replace theirs.
  function limits.join(task, define)
    for _, rule in ipairs(task.limits or {}) do
      local state = edit(rule[$RULE_KEY])
      state.users = state.users + 1
      if not same(state.rule, rule) and (define or same(state.rule, unbounded(rule[$RULE_KEY]))) then
        state.tokens = state.rule[$RULE_RATE] ~= 0 and min(level(state), rule[$RULE_BURST]) or rule[$RULE_BURST]
        state.rule, state.at = rule, max(state.at, now)
        reopen(rule[$RULE_KEY])
      end
    end
  end

  function limits.leave(task)
    for _, rule in ipairs(task.limits) do
      local state = edit(rule[$RULE_KEY])
      state.users = state.users - 1
      retire(state)
    end
  end

  -- Takes from all of the task's limits, or returns the key of the first that has no room.
  function limits.take(task)
    for _, rule in ipairs(task.limits) do
      if opens_at(get(rule[$RULE_KEY]), task.cost) ~= now then
        return rule[$RULE_KEY]
      end
    end
    for _, rule in ipairs(task.limits) do
      local state = edit(rule[$RULE_KEY])
      state.used = state.used + 1
      state.tokens = level(state) - min(task.cost, state.rule[$RULE_BURST])
      state.at = max(state.at, now)
    end
  end

  -- Takes slots for an imported task that is running, whether or not there is room.
  function limits.occupy(task)
    for _, rule in ipairs(task.limits or {}) do
      local state = edit(rule[$RULE_KEY])
      state.used = state.used + 1
    end
  end

  function limits.free(rules)
    for _, rule in ipairs(rules) do
      local state = edit(rule[$RULE_KEY])
      state.used = state.used - 1
      reopen(rule[$RULE_KEY])
      retire(state)
    end
  end

  function limits.hold(key, held_until)
    local state = edit(key)
    state.held_until = max(state.held_until, held_until)
    retire(state)
  end

  function limits.wake(key)
    write('ZREM', WAKE.limits, key)
    reopen(key)
    retire(get(key))
  end

  -- After the clock has stepped back, moves a limit that was last used in the future to the present.
  function limits.rewind(key)
    local state = limits.find(key)
    if state and state.at > now then
      state.held_until, state.at = max(state.held_until - (state.at - now), 0), now
      limits.put(state)
      limits.wake(key)
    end
  end

  deferred_writes[#deferred_writes + 1] = function()
    for key in pairs(touched) do
      if limit_states[key] then
        write('HSET', LIMIT_STATES, key, pack(limit_states[key]))
        write('ZADD', NS .. 'limits', '0', key)
      else
        write('HDEL', LIMIT_STATES, key)
        write('ZREM', NS .. 'limits', key)
      end
    end
  end
end
