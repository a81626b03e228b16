-- The backlogs of limits, which hold the tasks that cost more than their bursts.
--
-- Two sorted sets hold every backlog. A member of `backlog` is the limit's key and a READY_MEMBER. One of
-- `backlog_costs` has the cost between them, in bytes that sort as the numbers do.
--#include heads
--#include limits

local backlog = on_demand({}, function(backlog)
  function backlog.add(key, member, cost)
    write('ZADD', NS .. 'backlog', '0', pair(key, member))
    write('ZADD', NS .. 'backlog_costs', '0', pair(key, spack('>dc0', cost, member)))
    limits.count(limits.get(key), 'backlog', 1)
    limits.wake(limits.get(key))
  end

  -- `other_cost` is for a damaged task, when it is not known which of its two costs applied.
  function backlog.remove(key, member, cost, other_cost)
    write('ZREM', NS .. 'backlog', pair(key, member))
    for _, one in ipairs({ cost, other_cost }) do
      if one then
        write('ZREM', NS .. 'backlog_costs', pair(key, spack('>dc0', one, member)))
      end
    end
    limits.count(limits.get(key), 'backlog', -1)
  end

  -- The READY_MEMBERs of up to `most` tasks: the best ones, or with `cost`, those that cost no more than that.
  function backlog.members(key, most, cost)
    local prefix, costs = pair(key, ''), cost and spack('>d', cost) or ''
    local index = NS .. (cost and 'backlog_costs' or 'backlog')
    local found = run('ZRANGEBYLEX', index, '[' .. prefix, '(' .. prefix .. costs .. PREFIX_END, 'LIMIT', '0', most)
    for n = 1, #found do
      found[n] = string.sub(found[n], #prefix + #costs + 1)
    end
    return found
  end
end)
