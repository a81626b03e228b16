-- Limits: their stored states, their users and slots, and when they are to be reviewed (see waiters.lua).
--
-- A limit is a table with `key`, `state` and `exists`. Its state is a LimitState, with these fields added
-- while they are needed:
--   open, closed  How many of its waiters are open, and how many are closed.
--   backlog       How many tasks are in its backlog.
--   review_at     Its wake time.
--   cursors       Whose turn it is (see turns.lua).
--#include buffer
--#include token_bucket

-- `woken` has the limits that this script has woken, for its claim to review.
local limits = on_demand({ woken = {}, any_changed = false }, function(limits)
  --#include limit_layout
  local LIMIT_STATES = NS .. 'limit_states'
  local known, changed = {}, {}

  local function unbounded(key)
    return { key, 0, 0, $SECOND, 0 }
  end

  local function remember(key, packed)
    local state = packed and unpack_limit(key, packed)
      or { rule = unbounded(key), used = 0, tokens = 0, at = now, held_until = 0, users = 0, cursors = nil }
    local limit = {
      key = key, state = state, exists = packed ~= false, existed = packed ~= false, changed = false,
      was_review_at = state.review_at, woken = false, reviewed = false, search = false, served = false,
      joined = false, waiter = false,
    }
    known[key] = limit
    return limit
  end

  function limits.get(key)
    return known[key] or remember(key, call('HGET', LIMIT_STATES, key))
  end

  -- Reads many limits with one command.
  function limits.preload(keys)
    local unread, seen = small_array(), {}
    for n = 1, #keys do
      local key = keys[n]
      if not (known[key] or seen[key]) then
        unread[#unread + 1], seen[key] = key, true
      end
    end
    for n, packed in ipairs(fetch(LIMIT_STATES, unread)) do
      remember(unread[n], packed)
    end
  end

  -- Has the limit written when the script commits.
  local function save(limit)
    if not limit.changed then
      limit.changed, limits.any_changed, changed[#changed + 1] = true, true, limit
    end
  end
  limits.save = save

  -- Returns the limit for a change, and creates it if need be.
  local function edit(key)
    local limit = known[key] or limits.get(key)
    limit.exists = true
    save(limit)
    return limit
  end
  limits.edit = edit

  -- Adds to `open`, `closed` or `backlog`.
  function limits.count(limit, what, step)
    local count = (limit.state[what] or 0) + step
    limit.state[what] = count > 0 and count or nil
    save(limit)
  end

  -- Has the next claim review the limit, if anything waits for it or did.
  local function wake(limit)
    local state = limit.state
    if not limit.woken and (state.open or state.closed or state.backlog or state.review_at) then
      state.review_at, limit.woken = min(state.review_at or now, now), true
      limits.woken[#limits.woken + 1] = limit
      save(limit)
    end
  end
  limits.wake = wake

  -- Wakes up to `most` limits whose wake time is no later than `at`. Returns whether there may be more.
  function limits.wake_until(at, most)
    local keys = call('ZRANGE', WAKE.reviews, '-inf', digits(at), 'BYSCORE', 'LIMIT', '0', most)
    limits.preload(keys)
    for _, key in ipairs(keys) do
      if known[key].was_review_at then
        wake(known[key])
      else
        write('ZREM', WAKE.reviews, key)
      end
    end
    return #keys == most
  end

  -- Deletes a limit that nothing uses, as soon as it has nothing to remember.
  local function retire(limit)
    local state = limit.state
    if state.users ~= 0 or state.used ~= 0 or state.override then
      return
    end
    local idle_at = max(state.held_until, bucket.refilled_at(state, state.rule[$RULE_BURST]))
    if idle_at <= now then
      state.rule, state.tokens, state.at, state.held_until = unbounded(limit.key), 0, now, 0
      limit.exists, state.cursors = false, nil
      if wake_time('limits') ~= NONE then
        write('ZREM', WAKE.limits, limit.key)
      end
    else
      wake_by('limits', idle_at)
      run('ZADD', WAKE.limits, 'LT', digits(idle_at), limit.key)
    end
  end

  -- Counts one more user of each of these limits. With `define`, the rules replace theirs.
  function limits.join(rules, define)
    for _, rule in ipairs(rules or {}) do
      local limit = edit(rule[$RULE_KEY])
      local state = limit.state
      state.users = state.users + 1
      if (define or bucket.same(state.declared or state.rule, unbounded(limit.key)))
        and bucket.declare(state, rule) then
        wake(limit)
      end
    end
  end

  function limits.leave(rules)
    for _, rule in ipairs(rules) do
      local limit = edit(rule[$RULE_KEY])
      limit.state.users = limit.state.users - 1
      retire(limit)
    end
  end

  -- Takes slots for an imported task that is running, whether or not there is room.
  function limits.occupy(rules)
    for _, rule in ipairs(rules or {}) do
      local state = edit(rule[$RULE_KEY]).state
      state.used = state.used + 1
    end
  end

  function limits.free_slot(key)
    local limit = edit(key)
    limit.state.used = limit.state.used - 1
    wake(limit)
    retire(limit)
  end

  function limits.free(rules)
    for n = 1, #rules do
      limits.free_slot(rules[n][$RULE_KEY])
    end
  end

  function limits.hold(key, held_until)
    local limit = edit(key)
    limit.state.held_until = max(limit.state.held_until, held_until)
    retire(limit)
  end

  -- Takes tokens from a limit that has a rate, or returns them if the amount is negative.
  function limits.correct(key, amount)
    local limit = limits.get(key)
    local state = limit.state
    if state.rule[$RULE_RATE] ~= 0 then
      state.tokens, state.at = min(state.rule[$RULE_BURST], bucket.level(state) - amount), max(state.at, now)
      save(limit)
      wake(limit)
      retire(limit)
    end
  end

  -- Applies the bounds that an operator sets. With no rule, the declared ones apply again.
  function limits.override(key, rule)
    local limit = edit(key)
    local state = limit.state
    local declared = state.declared or state.rule
    state.override, state.declared = rule, nil
    if bucket.declare(state, declared) then
      wake(limit)
    end
    retire(limit)
  end

  -- Deletes a limit whose time in wake:limits has come, unless it is in use again.
  function limits.delete_if_idle(key)
    write('ZREM', WAKE.limits, key)
    retire(edit(key))
  end

  -- After the clock has stepped back, moves a limit that was last used in the future to the present.
  function limits.rewind(key)
    local limit = limits.get(key)
    local state = limit.state
    if state.at > now then
      state.held_until, state.at = max(state.held_until - (state.at - now), 0), now
      wake(limit)
      limits.delete_if_idle(key)
    end
  end

  function deferred.limits()
    local rescheduled = false
    for n = 1, #changed do
      local limit = changed[n]
      local key, review_at = limit.key, limit.exists and limit.state.review_at or nil
      if limit.exists then
        write('HSET', LIMIT_STATES, key, pack_limit(limit.state))
        if not limit.existed then
          write('ZADD', NS .. 'limits', '0', key)
        end
      elseif limit.existed then
        write('HDEL', LIMIT_STATES, key)
        write('ZREM', NS .. 'limits', key)
      end
      if review_at ~= limit.was_review_at then
        rescheduled = true
        if review_at then
          -- The worker that sent this script may be too busy to claim at that time, so others must know it.
          meta.notify = true
          write('ZADD', WAKE.reviews, scores[review_at], key)
        else
          write('ZREM', WAKE.reviews, key)
        end
      end
      limit.existed, limit.was_review_at, limit.changed, changed[n] = limit.exists, review_at, false, nil
    end
    if rescheduled or meta.review_at <= now then
      meta.review_at = tonumber(run('ZRANGE', WAKE.reviews, '0', '0', 'WITHSCORES')[2]) or NONE
    end
  end
end)
