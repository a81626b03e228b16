--#include tasks
-- Concurrency slots, token buckets, and the backlogs behind them. The arithmetic repeats buckets.py
-- operation for operation. A rule is the array {key, concurrency, rate, per, burst}.

local limits = {}
do
  local LIMIT_STATES = NS .. 'limit_states'
  local limit_states, touched = {}, {} -- false in `limit_states`: known not to exist

  local function level(limit_state)
    local rule = limit_state.rule
    return min(rule[5], limit_state.tokens + max(0, now - limit_state.at) * rule[3] / rule[4])
  end

  local function refilled_at(limit_state, need)
    local rule, short = limit_state.rule, need - level(limit_state)
    if rule[3] == 0 or short <= 1e-9 then
      return now
    end
    return now + math.ceil(min(short * rule[4] / rule[3], 36500 * $DAY))
  end

  -- When a task of this cost fits: now, later, or nil until a slot is freed.
  local function opens_at(limit_state, cost)
    local rule = limit_state.rule
    if rule[2] > 0 and limit_state.used >= rule[2] then
      return nil
    end
    return max(limit_state.held_until, refilled_at(limit_state, min(cost, rule[5])))
  end

  local function unbounded(key)
    return { key, 0, 0, $SECOND, 0 }
  end

  local function same(a, b)
    return a[2] == b[2] and a[3] == b[3] and a[4] == b[4] and a[5] == b[5]
  end

  function limits.find(key)
    if limit_states[key] == nil then
      local packed = call('HGET', LIMIT_STATES, key)
      limit_states[key] = packed and cmsgpack.unpack(packed)
    end
    return limit_states[key]
  end

  function limits.put(limit_state)
    local key = limit_state.rule[1]
    limit_states[key], touched[key] = limit_state, true
    return limit_state
  end

  local function get(key)
    return limits.find(key)
      or { rule = unbounded(key), used = 0, tokens = 0, at = now, held_until = 0, users = 0 }
  end

  local function edit(key)
    return limits.put(get(key))
  end

  local function wake_by(key, at)
    return run('ZADD', WAKE.limits, 'LT', 'CH', digits(at), key) > 0
  end

  -- Deletes a limit that nothing uses, as soon as it has nothing to remember.
  local function retire(limit_state)
    if limit_state.users ~= 0 or limit_state.used ~= 0 then
      return
    end
    local key, idle_at = limit_state.rule[1], max(limit_state.held_until, refilled_at(limit_state, limit_state.rule[5]))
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
      local limit_state = edit(rule[1])
      limit_state.users = limit_state.users + 1
      if not same(limit_state.rule, rule) and (define or same(limit_state.rule, unbounded(rule[1]))) then
        limit_state.tokens = limit_state.rule[3] ~= 0 and min(level(limit_state), rule[5]) or rule[5]
        limit_state.rule, limit_state.at = rule, max(limit_state.at, now)
        reopen(rule[1])
      end
    end
  end

  function limits.leave(task)
    for _, rule in ipairs(task.limits) do
      local limit_state = edit(rule[1])
      limit_state.users = limit_state.users - 1
      retire(limit_state)
    end
  end

  -- Takes from all of the task's limits, or returns the key of the first that has no room.
  function limits.take(task)
    for _, rule in ipairs(task.limits) do
      if opens_at(get(rule[1]), task.cost) ~= now then
        return rule[1]
      end
    end
    for _, rule in ipairs(task.limits) do
      local limit_state = edit(rule[1])
      limit_state.used = limit_state.used + 1
      limit_state.tokens = level(limit_state) - min(task.cost, limit_state.rule[5])
      limit_state.at = max(limit_state.at, now)
    end
  end

  function limits.occupy(task)
    for _, rule in ipairs(task.limits or {}) do
      local limit_state = edit(rule[1])
      limit_state.used = limit_state.used + 1
    end
  end

  function limits.free(rules)
    for _, rule in ipairs(rules) do
      local limit_state = edit(rule[1])
      limit_state.used = limit_state.used - 1
      reopen(rule[1])
      retire(limit_state)
    end
  end

  function limits.hold(key, till)
    local limit_state = edit(key)
    limit_state.held_until = max(limit_state.held_until, till)
    retire(limit_state)
  end

  function limits.wake(key)
    write('ZREM', WAKE.limits, key)
    reopen(key)
    retire(get(key))
  end

  function limits.rewind(key)
    local limit_state = limits.find(key)
    if limit_state and limit_state.at > now then
      limit_state.held_until, limit_state.at = max(limit_state.held_until - (limit_state.at - now), 0), now
      limits.put(limit_state)
      limits.wake(key)
    end
  end

  final_writes[#final_writes + 1] = function()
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
