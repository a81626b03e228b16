-- Links from tasks to the tasks that spawned them. A link outlives its task while others point to it.
--
-- The hash `links` has each child's depth and parent. The sorted set `spawned` has pair(parent, child).
--#include tasks

local links = on_demand({}, function(links)
  local LINKS, SPAWNED = NS .. 'links', NS .. 'spawned'
  -- The links read so far by child, with false for a task that has none.
  local known = {}
  -- How many more links this script may walk up through.
  local budget = 2 * $BATCH_SIZE

  local function remember(child, packed)
    known[child] = packed and { depth = sunpack('<d', packed), parent = string.sub(packed, 9) }
  end

  -- Reads the links of many tasks with one command.
  function links.preload(ids)
    for n, packed in ipairs(fetch(LINKS, ids)) do
      remember(ids[n], packed)
    end
  end

  local function link_of(child)
    if known[child] == nil then
      remember(child, run('HGET', LINKS, child))
    end
    return known[child]
  end

  local function remove(child)
    write('HDEL', LINKS, child)
    write('ZREM', SPAWNED, pair(known[child].parent, child))
    known[child] = false
  end

  local function put(child, parent, depth)
    if link_of(child) then
      remove(child)
    end
    depth = depth or 1 + (link_of(parent) and known[parent].depth or 0)
    known[child] = { depth = depth, parent = parent }
    write('HSET', LINKS, child, spack('<dc0', depth, parent))
    write('ZADD', SPAWNED, '0', pair(parent, child))
  end

  local function is_stored(id)
    return tasks[id] or (tasks[id] == nil and call('HEXISTS', TASKS, id) == 1)
  end

  -- Up to `most` of the parent's children whose ids sort after `after`.
  function links.children(parent, after, most)
    local prefix = pair(parent, '')
    local found = run('ZRANGEBYLEX', SPAWNED, '(' .. prefix .. after, '(' .. prefix .. PREFIX_END, 'LIMIT', '0', most)
    for n = 1, #found do
      found[n] = string.sub(found[n], #prefix + 1)
    end
    return found
  end

  -- If this task has been deleted, removes its link unless that is needed, and goes on upwards.
  function links.prune(id)
    while link_of(id) and not is_stored(id) do
      if budget == 0 then
        -- Maintenance goes on from here.
        return add_wake('links', now, id)
      end
      local link, children = known[id], links.children(id, '', 2)
      if #children > (link.depth > $LINKED_DEPTH and 1 or 0) then
        return
      end
      remove(id)
      if children[1] then
        return link_of(children[1]) and put(children[1], link.parent, known[children[1]].depth)
      end
      id, budget = link.parent, budget - 1
    end
  end

  function links.add(task)
    -- The id may have belonged to a deleted task, whose link is still there.
    local earlier = link_of(task.id)
    put(task.id, task.spawned_by)
    if earlier then
      links.prune(earlier.parent)
    end
  end

  -- The ids that the task's link leads up through, as far as the first task that has not been deleted.
  function links.ancestors(task)
    local found, seen, link = {}, {}, task.spawned_by and link_of(task.id)
    -- Ids that are used again can close a loop of links.
    while link and not seen[link.parent] and #found < $PAGE_ROWS do
      found[#found + 1], seen[link.parent] = link.parent, true
      link = not is_stored(link.parent) and link_of(link.parent)
    end
    return found
  end

  -- Makes the links of an imported task, from the top down so that each has its depth.
  function links.load(task, ancestors)
    for n = #ancestors - 1, 1, -1 do
      if not link_of(ancestors[n]) then
        put(ancestors[n], ancestors[n + 1])
      end
    end
    if ancestors[1] or task.spawned_by then
      put(task.id, ancestors[1] or task.spawned_by)
    end
  end
end)
