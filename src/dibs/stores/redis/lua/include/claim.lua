-- The general claim. It chooses tasks by their heads alone, and then reads and leases them together.
--#include leases
--#include waiters
--#include settle

local claim = on_demand({}, function(claim)
  -- A claim walks the index of all open groups. Once it has skipped this many, it asks whether merging the
  -- lanes that it wants would be cheaper.
  local SKIPS_BEFORE_MERGE = 4

  local function is_open(group)
    return not group.closed
  end

  local function new_search(subscription)
    local search = turns.search(subscription.state, is_open)
    function search.filter(found)
      local their_lanes, wanted, keys = {}, {}, {}
      for n = 1, #found do
        their_lanes[n] = found[n].lane
      end
      wanted_lanes.look_up(their_lanes)
      for n = 1, #found do
        local group = found[n]
        if group.lane.wanted then
          wanted[#wanted + 1], keys[#keys + 1] = group, group.limit_keys[1]
        end
      end
      limits.preload(keys)
      local skipped = search.skipped + #found - #wanted
      if #wanted < #found and skipped >= SKIPS_BEFORE_MERGE and not search.abandoned then
        local merged = wanted_lanes.list(skipped, min(4 * skipped, $BATCH_SIZE))
        search.abandoned = merged and OPEN
        for _, lane in ipairs(merged or {}) do
          turns.add_index(search, lane_prefix(false, lane.queue, lane.name))
        end
      end
      return wanted
    end
    turns.add_index(search, OPEN)
    return search
  end

  -- Takes up to `most` heads out of their groups, best first, and stops once their payloads reach `bytes_left`.
  local function choose(search, subscription, most, bytes_left)
    local heads, count = {}, 0
    while count < most and (bytes_left > 0 or count == 0) and waiters.passed < $BATCH_SIZE do
      turns.room = most - count
      waiters.review_woken()
      local head = turns.first(search)
      if not head then
        -- The room that a limit has left may let in a waiter that this claim wants.
        waiters.finish_reviews()
        head = turns.first(search)
      end
      if not head then
        break
      elseif (head.expires_at or head.group.limit_keys[1]) and not waiters.admit(head) then
        waiters.passed = waiters.passed + 1
      else
        count, bytes_left = count + 1, bytes_left - head.size
        heads[count] = head
        subscription.changed = rotation.after_start(subscription.state, head) or subscription.changed
        groups.take_head(head.group, most - count)
      end
    end
    return heads, bytes_left
  end

  local function job_of(task, payload, spec)
    local lane = task.lane
    lane.names = lane.names or pack(lane.name, lane.queue)
    local suffix = job_suffix(spec, task.attempts, task.max_attempts or NONE, job_rest(task))
    return job_piece(task.id, task.token, task.fence, lane.names, payload, suffix)
  end

  local function start(task, request, token, fence)
    local default_attempts = task.lane.default_attempts
    task.status, task.place, task.token, task.fence = 'running', 'leased', token, fence
    task.worker, task.lease = request.worker, request.lease
    task.started_at, task.wake_at = now, now + request.lease
    task.attempts, task.claims = task.attempts + 1, task.claims + 1
    task.max_attempts = task.max_attempts or (default_attempts ~= NONE and default_attempts or nil)
    if task.awaits then
      task.awaits = nil
    end
    if task.wanted then
      -- The claim has taken from the permit's limits along with the task's own.
      task.permits, task.wanted = { task.wanted }, nil
    end
    tally(task.lane, 'started', 1)
    tally(task.lane, 'wait_time', max(0, now - task.run_at))
    save(task)
  end

  -- Leases the chosen tasks, and returns their Jobs and ids. It leaves out any that is lost or unreadable.
  local function lease(request, heads, used)
    local ids = {}
    for n = 1, #heads do
      ids[n] = heads[n].id
    end
    local packed, found = fetch(TASKS, ids), {}
    for n = 1, #ids do
      -- What Redis holds is out of date for a task that this script has read.
      found[n] = tasks[ids[n]] == nil and packed[n]
    end
    -- These are read directly, and this script may have just made a hook's task or continued another.
    flush(BYTES.payload)
    flush(BYTES.spec)
    return lease_tasks(request, ids, found, used, lanes, function(n, token, fence, payload, spec)
      remember_task(ids[n], packed[n])
      local task = take_from_group(ids[n])
      if task then
        start(task, request, token, fence)
        return job_of(task, payload, spec)
      end
      for _, key in ipairs(heads[n].group.limit_keys) do
        limits.free_slot(key)
      end
      waiters.passed = waiters.passed + 1
    end)
  end

  local function find_and_lease(request)
    local jobs, ids, bytes_left = {}, {}, request.max_bytes
    wanted_lanes.begin(request)
    local search = new_search(request.subscription)
    waiters.begin(search)
    -- This goes round again only for a claim that is too large for one command, or that met a damaged task.
    repeat
      local most = min(#request.tokens - #jobs, CHUNK)
      local heads
      heads, bytes_left = choose(search, request.subscription, most, bytes_left)
      if not heads[1] then
        break
      end
      local some_jobs, some_ids = lease(request, heads, #jobs)
      for n = 1, #some_jobs do
        jobs[#jobs + 1], ids[#ids + 1] = some_jobs[n], some_ids[n]
      end
    until bytes_left <= 0 or (#some_jobs == #heads and #heads < CHUNK)
    turns.room = $BATCH_SIZE
    waiters.review_woken()
    waiters.finish_reviews()
    return jobs, ids
  end

  -- Renews the tasks that this request took earlier and still holds, and returns their ids.
  local function still_held(request, ids)
    local held = {}
    preload(ids)
    for n, id in ipairs(ids) do
      if request.tokens[n] and token_verdict(id, request.tokens[n]) == 'ok' then
        settle.renew(id, request.tokens[n])
        held[#held + 1] = id
      end
    end
    return held
  end

  local function serve_again(request, taken)
    local ids = still_held(request, taken)
    local jobs, specs = fetch(BYTES.payload, ids), fetch(BYTES.spec, ids)
    for n, id in ipairs(ids) do
      tasks[id].has_steps = steps.any(id)
      jobs[n] = job_of(tasks[id], jobs[n] or '', specs[n] or '')
    end
    return jobs, ids, false
  end

  -- Returns the packed Jobs, their ids, and whether the claim stopped before it had looked everywhere.
  -- A resent request gets the tasks that its first try took.
  function claim.serve(request)
    local key = 'claim:' .. request.requester
    local receipt = history.receipt(key)
    if receipt then
      -- The ids are unpacked only for a resend.
      local offset, turn = cmsgpack.unpack_one(receipt)
      if turn == request.turn then
        return serve_again(request, select(2, cmsgpack.unpack_one(receipt, offset)))
      elseif turn > request.turn then
        return {}, {}, false
      end
    end
    local jobs, ids = find_and_lease(request)
    if ids[1] or request.is_repeat then
      history.put_receipt(key, pack(request.turn, ids))
    end
    return jobs, ids, waiters.more or waiters.passed >= $BATCH_SIZE
  end

  -- Keeps alive the tasks of a claim whose reply has not reached its worker.
  function claim.renew_undelivered(request)
    local receipt = history.receipt('claim:' .. request.requester)
    if receipt then
      local turn, ids = cmsgpack.unpack(receipt)
      if turn == request.turn then
        still_held(request, ids)
      end
    end
  end
end)
