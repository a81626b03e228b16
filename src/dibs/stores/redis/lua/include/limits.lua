--#include tasks
-- Concurrency slots, token buckets, and the backlogs behind them. The arithmetic repeats buckets.py
-- operation for operation. A rule is the array {key, concurrency, rate, per, burst}.

local limits = {}
do
  local GAUGES = NS .. 'gauges'
  local gauges, touched = {}, {} -- false in `gauges`: known not to exist

  local function level(gauge)
    local rule = gauge.rule
    return min(rule[5], gauge.tokens + max(0, now - gauge.at) * rule[3] / rule[4])
  end

  local function refilled_at(gauge, need)
    local rule, short = gauge.rule, need - level(gauge)
    if rule[3] == 0 or short <= 1e-9 then
      return now
    end
    return now + math.ceil(min(short * rule[4] / rule[3], 36500 * $DAY))
  end

  -- When a task of this cost fits: now, later, or nil until a slot is freed.
  local function opens_at(gauge, cost)
    local rule = gauge.rule
    if rule[2] > 0 and gauge.used >= rule[2] then
      return nil
    end
    return max(gauge.held_until, refilled_at(gauge, min(cost, rule[5])))
  end

  local function unbounded(key)
    return { key, 0, 0, $SECOND, 0 }
  end

  local function same(a, b)
    return a[2] == b[2] and a[3] == b[3] and a[4] == b[4] and a[5] == b[5]
  end

  function limits.find(key)
    if gauges[key] == nil then
      local packed = call('HGET', GAUGES, key)
      gauges[key] = packed and cmsgpack.unpack(packed)
    end
    return gauges[key]
  end

  function limits.put(gauge)
    local key = gauge.rule[1]
    gauges[key], touched[key] = gauge, true
    return gauge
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
  local function retire(gauge)
    if gauge.users ~= 0 or gauge.used ~= 0 then
      return
    end
    local key, idle_at = gauge.rule[1], max(gauge.held_until, refilled_at(gauge, gauge.rule[5]))
    if idle_at <= now then
      gauges[key], touched[key] = false, true
      write('ZREM', WAKE.limits, key)
    else
      wake_by(key, idle_at)
    end
  end

  local function best_at(place, key, lane)
    local index = gate_key(place, key, lane)
    local member = run('ZRANGE', index, '0', '0')[1]
    if member and not find(ranked_id(member)) then
      set_aside(ranked_id(member), index, member)
      return best_at(place, key, lane)
    end
    return member and tasks[ranked_id(member)]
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
      admitted.place, meta.hint = 'ready', true
      save(admitted)
    end
    if opening and not admitted and wake_by(key, opening) then
      meta.hint = true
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
      local gauge = edit(rule[1])
      gauge.users = gauge.users + 1
      if not same(gauge.rule, rule) and (define or same(gauge.rule, unbounded(rule[1]))) then
        gauge.tokens = gauge.rule[3] ~= 0 and min(level(gauge), rule[5]) or rule[5]
        gauge.rule, gauge.at = rule, max(gauge.at, now)
        reopen(rule[1])
      end
    end
  end

  function limits.leave(task)
    for _, rule in ipairs(task.limits) do
      local gauge = edit(rule[1])
      gauge.users = gauge.users - 1
      retire(gauge)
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
      local gauge = edit(rule[1])
      gauge.used = gauge.used + 1
      gauge.tokens = level(gauge) - min(task.cost, gauge.rule[5])
      gauge.at = max(gauge.at, now)
    end
  end

  function limits.occupy(task)
    for _, rule in ipairs(task.limits or {}) do
      local gauge = edit(rule[1])
      gauge.used = gauge.used + 1
    end
  end

  function limits.free(rules)
    for _, rule in ipairs(rules) do
      local gauge = edit(rule[1])
      gauge.used = gauge.used - 1
      reopen(rule[1])
      retire(gauge)
    end
  end

  function limits.hold(key, till)
    local gauge = edit(key)
    gauge.held_until = max(gauge.held_until, till)
    retire(gauge)
  end

  function limits.wake(key)
    write('ZREM', WAKE.limits, key)
    reopen(key)
    retire(get(key))
  end

  function limits.rewind(key)
    local gauge = limits.find(key)
    if gauge and gauge.at > now then
      gauge.held_until, gauge.at = max(gauge.held_until - (gauge.at - now), 0), now
      limits.put(gauge)
      limits.wake(key)
    end
  end

  closers[#closers + 1] = function()
    for key in pairs(touched) do
      if gauges[key] then
        write('HSET', GAUGES, key, pack(gauges[key]))
        write('ZADD', NS .. 'limits', '0', key)
      else
        write('HDEL', GAUGES, key)
        write('ZREM', NS .. 'limits', key)
      end
    end
  end
end
