-- A parent whose status changes is marked, and edges.lua later brings its edges up to date.
--#include buffer

-- `completed` has the parents that the fast path has completed, which need not be read.
local marks = on_demand({ completed = {}, any_added = false }, function(marks)
  local MARKED = NS .. 'marked'
  -- Most tasks have no dependents, so those that changed are looked up together.
  local changed = {}

  function marks.add(id)
    marks.any_added, changed[#changed + 1] = true, id
  end

  function marks.remove(id)
    write('ZREM', MARKED, id)
  end

  function deferred.marks()
    if not changed[1] then
      return
    end
    local last, members = nil, {}
    for n, edges in ipairs(fetch(NS .. 'fanout', changed)) do
      if edges then
        last = (last or tonumber(run('ZRANGE', MARKED, '-1', '-1', 'WITHSCORES')[2]) or 0) + 1
        members[#members + 1] = format('%d', last)
        members[#members + 1] = changed[n]
        meta.no_pauses_or_marks = 0
      end
    end
    for start = 1, #members, CHUNK do
      call('ZADD', MARKED, 'NX', unpack(members, start, min(#members, start + CHUNK - 1)))
    end
    changed = {}
  end

  -- Up to `most` marked parents, oldest mark first.
  function marks.oldest(most)
    deferred.marks()
    return run('ZRANGE', MARKED, '0', scores[most - 1])
  end
end)
