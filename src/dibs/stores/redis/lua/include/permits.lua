-- Permits: the slots and tokens that a running task takes from limits for one of its steps.
--#include tasks

local permits = on_demand({}, function(permits)
  -- Whether a waiter at the limit has this priority or a higher one.
  local function has_waiter_from(limit, priority)
    for _, closed in ipairs({ false, true }) do
      local prefix = groups.waiters_prefix(limit.key, closed)
      local till = '(' .. prefix .. spack('>I4', TOP_RANK - priority) .. PREFIX_END
      if limit.state[closed and 'closed' or 'open']
        and call('ZRANGEBYLEX', HEADS, '[' .. prefix, till, 'LIMIT', '0', '1')[1] then
        return true
      end
    end
    return false
  end

  -- Returns 0 if the task now holds the permit, or else when there may be room, or NONE if that is not known.
  function permits.acquire(task, permit)
    local rules, cost, at = permit[$PERMIT_LIMITS], permit[$PERMIT_COST], now
    for _, held in ipairs(task.permits or {}) do
      if held[$PERMIT_STEP] == permit[$PERMIT_STEP] then
        return 0
      end
    end
    limits.join(rules, true)
    for _, rule in ipairs(rules) do
      local limit = limits.get(rule[$RULE_KEY])
      at = max(at, has_waiter_from(limit, task.priority) and NONE or bucket.opens_at(limit.state, cost))
    end
    if at > now then
      limits.leave(rules)
      return at
    end
    for _, rule in ipairs(rules) do
      bucket.spend(limits.edit(rule[$RULE_KEY]).state, cost)
    end
    task.permits = task.permits or {}
    task.permits[#task.permits + 1] = permit
    save(task)
    return 0
  end

  -- Gives up the permit of one step, if the task holds it.
  function permits.release(task, step)
    for n, permit in ipairs(task.permits or {}) do
      if permit[$PERMIT_STEP] == step then
        table.remove(task.permits, n)
        task.permits = task.permits[1] and task.permits
        limits.leave(permit[$PERMIT_LIMITS])
        limits.free(permit[$PERMIT_LIMITS])
        return save(task)
      end
    end
  end

  -- Takes all permits from a task whose claim is ending. Returns the rules of every slot that the claim holds,
  -- its own limits' too, for the caller to free.
  function permits.surrender(task)
    if not task.permits then
      return task.limits
    end
    local slots = { unpack(task.limits or {}) }
    for _, permit in ipairs(task.permits) do
      limits.leave(permit[$PERMIT_LIMITS])
      for _, rule in ipairs(permit[$PERMIT_LIMITS]) do
        slots[#slots + 1] = rule
      end
    end
    task.permits = nil
    return slots
  end

  -- Its group depends on the permit that it wants, so it leaves its place first.
  function permits.stop_wanting(task)
    leave_place(task)
    limits.leave(task.wanted[$PERMIT_LIMITS])
    task.wanted = nil
  end

  -- Counts an imported task as a user of its permits' limits, and takes the slots of those that it holds.
  function permits.load(task)
    limits.join(task.wanted and task.wanted[$PERMIT_LIMITS], false)
    for _, permit in ipairs(task.permits or {}) do
      limits.join(permit[$PERMIT_LIMITS], false)
      limits.occupy(permit[$PERMIT_LIMITS])
    end
  end
end)
