-- Labels: an index from a string to the tasks that have it.
--#include buffer

local labels = on_demand({}, function(labels)
  function labels.add(task)
    for _, label in ipairs(task.labels or {}) do
      write('ZADD', NS .. 'label:' .. label, format('%d', task.seq), task.id)
    end
  end

  function labels.remove(task)
    for _, label in ipairs(task.labels or {}) do
      write('ZREM', NS .. 'label:' .. label, task.id)
    end
  end

  -- The ids of the newest tasks with the label, among those whose seq is below `before` if that is given.
  function labels.newest(label, before, limit)
    local from = before and '(' .. digits(before) or '+inf'
    return call('ZREVRANGEBYSCORE', NS .. 'label:' .. label, from, '-inf', 'LIMIT', 0, limit)
  end
end)
