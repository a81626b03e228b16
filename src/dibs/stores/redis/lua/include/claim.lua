-- The general claim: merges the lanes that were asked for, and leases the best of their ready tasks.
--#include pauses
--#include wire
--#include settle

local claim = {}
do
  -- Puts the lane's best ready task in `lane.head`. Tasks are read in pages that grow as they are used up.
  local function advance(lane, room)
    while true do
      if lane.changed or lane.at >= #lane.page then
        -- A limit may add one task after another to the lane, and each makes the page out of date.
        lane.size = min(room, lane.changed and 2 or lane.size)
        local page = run('ZRANGE', lane.ready, 0, lane.size - 1)
        if not page[1] then
          lane.head, lane.active = nil, false
          return write('SREM', NS .. 'active', lane.key)
        end
        local ids = {}
        for n = 1, #page do
          ids[n] = member_id(page[n])
        end
        preload(ids)
        lane.page, lane.at, lane.size, lane.changed = page, 0, lane.size * 2, false
      end
      lane.at = lane.at + 1
      local member = lane.page[lane.at]
      lane.head = tasks[member_id(member)]
      if not lane.head then
        set_aside(member_id(member), lane.ready, member)
      elseif lane.head.place == 'ready' then
        return
      end
    end
  end

  -- Restores the order of a heap of lanes, which has the lane with the best head on top.
  local function sift_down(heap, at)
    local size = #heap
    while 2 * at <= size do
      local child = 2 * at
      if child < size and precedes(heap[child + 1].head, heap[child].head) then
        child = child + 1
      end
      if not precedes(heap[child].head, heap[at].head) then
        return
      end
      heap[at], heap[child], at = heap[child], heap[at], child
    end
  end

  local function open_lanes(request, any_pause)
    local wanted, heap, room = {}, {}, #request.tokens
    for _, key in ipairs(run('SMEMBERS', NS .. 'active')) do
      local lane = lanes[key]
      if wants(request, lane.queue, lane.name) and not (any_pause and is_paused(lane)) then
        wanted[#wanted + 1] = lane
      end
    end
    for _, lane in ipairs(wanted) do
      lane.page, lane.at, lane.size, lane.changed = {}, 0, math.ceil(room / #wanted), false
      advance(lane, room)
      heap[#heap + 1] = lane.head and lane
    end
    for at = math.floor(#heap / 2), 1, -1 do
      sift_down(heap, at)
    end
    return heap
  end

  local function take(task, request, token)
    local default_attempts = request.names and request.names[task.lane.name]
    meta.fence = next_fence()
    task.status, task.place, task.token, task.fence = 'running', 'leased', token, meta.fence
    task.worker, task.lease = request.worker, request.lease
    task.started_at, task.wake_at = now, now + request.lease
    task.attempts, task.claims = task.attempts + 1, task.claims + 1
    task.max_attempts = task.max_attempts or (default_attempts ~= 0 and default_attempts or nil)
    if task.gate or task.awaits then
      task.gate, task.awaits = nil, nil
    end
    tally(task.lane, 'started', 1)
    tally(task.lane, 'wait_time', max(0, now - task.run_at))
    save(task)
  end

  -- Leases the task. Returns false if it has expired or a limit stops it.
  local function try_take(task, request, token)
    if task.wake_at and task.wake_at <= now then
      changes.expire(task)
      return false
    end
    local gate, full = task.gate, task.limits and limits.take(task)
    if full then
      task.place, task.gate = 'backlog', full
      save(task)
      limits.refresh(full, task.lane)
    else
      take(task, request, token)
    end
    if gate and gate ~= full then
      limits.refresh(gate, task.lane)
    end
    return not full
  end

  -- Trying a task changes no lane but its own, so only the top of the heap ever moves.
  local function search(request, any_pause)
    local ids, count, passed, wanted = {}, 0, 0, #request.tokens
    local bytes_left = request.max_bytes
    local heap = wanted > 0 and open_lanes(request, any_pause) or {}
    while heap[1] do
      local lane = heap[1]
      if try_take(lane.head, request, request.tokens[count + 1]) then
        count = count + 1
        ids[count] = lane.head.id
        bytes_left = bytes_left - lane.head.payload_size
      else
        passed = passed + 1
      end
      if count == wanted or passed >= $BATCH_SIZE or bytes_left <= 0 then
        break
      end
      advance(lane, wanted - count)
      if not lane.head then
        heap[1] = heap[#heap]
        heap[#heap] = nil
      end
      if heap[2] then
        sift_down(heap, 1)
      end
    end
    return ids, passed >= $BATCH_SIZE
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

  -- The ids of the tasks claimed, and whether the search gave up after passing over BATCH_SIZE others.
  -- A resent request gets the tasks that its first try took.
  function claim.serve(request, any_pause)
    local key = 'claim:' .. request.requester
    local receipt = history.receipt(key)
    if receipt then
      -- The ids are unpacked only for a resend.
      local offset, turn = cmsgpack.unpack_one(receipt)
      if turn == request.turn then
        return still_held(request, select(2, cmsgpack.unpack_one(receipt, offset))), false
      elseif turn > request.turn then
        return {}, false
      end
    end
    local ids, stopped = search(request, any_pause)
    if ids[1] or request.is_repeat then
      history.put_receipt(key, pack(request.turn, ids))
    end
    return ids, stopped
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

  function claim.job_pieces(ids)
    local payloads, specs, pieces = fetch(BYTES.payload, ids), fetch(BYTES.spec, ids), {}
    for n = 1, #ids do
      local task = tasks[ids[n]]
      local lane = task.lane
      lane.piece = lane.piece or pack(lane.name, lane.queue)
      local rest = pack(task.after or {}, task.suspect or false, not task.limits, task.cost, task.fair, task.order, task.debounce)
      local suffix = job_suffix(specs[n] or '', task.attempts, task.max_attempts or NONE, rest)
      pieces[n] = job_piece(task.id, task.token, task.fence, lane.piece, payloads[n] or '', suffix)
    end
    return pieces
  end
end
