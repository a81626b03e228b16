-- Deleting final tasks, with all that belongs to them.
--#include attempts
--#include graph
--#include history
--#include labels
--#include lines
--#include links
--#include logs
--#include tombstones

local deletion = on_demand({}, function(deletion)
  -- A script that deletes tasks makes no logs or links, so if there are none it need not look for each task's.
  local has_logs, has_links = call('EXISTS', NS .. 'log_ids') == 1, call('EXISTS', NS .. 'links') == 1
  -- The ids that `prepare` found to have no dependents, the keys to unlink, and how many tasks have been deleted
  -- from each block of the zone map (see seqs.lua), by its lowest seq.
  local childless, own_keys, deleted_from = {}, small_array(), {}

  -- Reads what deleting the packed tasks in `found` needs, with few commands. Returns a table for each, which may be
  -- only an outline (see packing.lua), or false for one that is lost or unreadable.
  function deletion.prepare(ids, found)
    for n = 1, #found do
      local id, packed = ids[n], found[n]
      local intact, outline = pcall(packing.outline, id, packed)
      if not (intact and outline and tasks[id] == nil) then
        remember_task(id, packed)
        outline = tasks[id]
      end
      found[n] = outline
    end
    for n, dependents in ipairs(meta.has_edges == 1 and fetch(NS .. 'fanout', ids) or {}) do
      childless[ids[n]] = not dependents
    end
    if has_links then
      links.preload(ids)
    end
    return found
  end

  -- Returns the bytes of history that it read.
  local function leave_tombstones(task, entries_key)
    local id, since, bytes = task.id, now - $RESEND_WINDOW, 0
    if task.created_at > since then
      tombstones.put(tombstone_of(id, task.origin), '')
    end
    if task.token and (task.finished_at or 0) > since then
      tombstones.put(tombstone_of(id, nil, task.token), 'completed')
    end
    -- No attempt ended after the task did, so an old task's history need not be read.
    if (task.finished_at or now) > since and call('EXISTS', entries_key) == 1 then
      for _, entry in ipairs(history.entries(id)) do
        bytes = bytes + $ROW_OVERHEAD + (entry.data and #entry.data or 0)
        if entry.token and entry.at > since then
          tombstones.put(tombstone_of(id, nil, entry.token), entry.kind)
        end
      end
    end
    return bytes
  end

  local function erase(task)
    local id, block = task.id, task.seq - task.seq % $SEQ_BLOCK
    leave_place(task)
    write('ZREM', status_index(task.lane, task.was_status), id)
    if task.was_status == 'dead_letter' and task.order then
      write('ZREM', NS .. 'label:$BLOCKING', id)
    end
    deleted_from[block] = (deleted_from[block] or 0) + 1
    write('HDEL', TASKS, id)
    for n = 1, #BYTE_FIELDS do
      write('HDEL', BYTES[BYTE_FIELDS[n]], id)
    end
    tasks[id] = false
  end

  -- Deletes a final task unless a dependent or a cancelled lease needs it. Also returns the work done, in rows.
  function deletion.delete(task)
    local id = task.id
    if (meta.has_edges == 1 and not childless[id] and graph.has_children(id)) or cancelled_lease_of(id) then
      return 'needed', 0
    end
    local entries_key, size = NS .. 'entries:' .. id, #own_keys
    local bytes = leave_tombstones(task, entries_key)
    own_keys[size + 1], own_keys[size + 2] = entries_key, NS .. 'steps:' .. id
    own_keys[size + 3] = NS .. 'step_order:' .. id
    flush(own_keys[size + 3])
    if has_logs then
      logs.delete_streams(id)
    end
    if task.labels then
      labels.remove(task)
    end
    if task.order_position then
      lines.leave(task, 'order')
    end
    erase(task)
    if has_links then
      links.prune(id)
    end
    return 'ok', math.floor(bytes / $ROW_BYTES) + (task.has_edges and graph.remove_edges(task) or 0)
  end

  -- Counts deleted tasks out of their block, so that it goes with its last task.
  local function shrink_block(first, count)
    if meta.seq < first + $SEQ_BLOCK then
      meta.block_tasks = max(meta.block_tasks - count, 0)
      return
    end
    local member = call('ZRANGEBYSCORE', SEQ_BLOCKS, scores[first], scores[first])[1]
    if member then
      local _, earliest, latest, held = sunpack(SEQ_BLOCK_MEMBER, member)
      if held > count then
        call('ZADD', SEQ_BLOCKS, scores[first], spack(SEQ_BLOCK_MEMBER, first, earliest, latest, held - count))
      end
      call('ZREM', SEQ_BLOCKS, member)
    end
  end

  function deferred.deletions()
    -- UNLINK frees a long hash or list in the background.
    for start = 1, #own_keys, CHUNK do
      call('UNLINK', unpack(own_keys, start, min(#own_keys, start + CHUNK - 1)))
    end
    for first, count in pairs(deleted_from) do
      shrink_block(first, count)
    end
    own_keys, deleted_from = {}, {}
  end
end)
