--#include fast_enqueue
--#include transitions
-- Storing new tasks: first a plan that may refuse and writes nothing, then the writes.

local function new_task(params, lane)
  local task = {
    id = params[ID], seq = 0, lane = lane, status = 'queued', place = 'blocked', priority = params[PRIORITY],
    created_at = now, origin = params[ORIGIN], plain = params[PLAIN], attempts = 0, claims = 0,
    fence = 0, lease = 0, cost = 1, open_edges = 0, failed_edges = 0, wake_at = nil, gate = nil,
    was_status = nil, was_place = nil, was_run_at = nil, was_wake_at = nil, was_gate = nil, dirty = false,
  }
  if params[OPTIONS] then
    for field, value in pairs(params[OPTIONS]) do
      task[field] = value
    end
  end
  task.run_at = task.run_at or now + (task.delay or 0)
  return task
end

-- Returns the tasks to store and the ids that answer drafts, both by position; or a refusal, third.
local function plan(inserts)
  local ids, receipts = {}, {}
  for n = 1, #inserts do
    ids[n], receipts[n] = inserts[n][ID], tombstone_key(inserts[n][ID], inserts[n][ORIGIN])
  end
  preload(ids)
  local buried = fetch(RECEIPTS, receipts)
  local fresh, answers, planned, doomed, holders, lane = {}, {}, {}, {}, {}, {}

  local function consider(n, params)
    local id = params[ID]
    if params[NAME] ~= lane.name or params[QUEUE] ~= lane.queue then
      lane = lanes[pair(params[QUEUE], params[NAME])]
    end
    local task, earlier = new_task(params, lane), planned[id] or tasks[id]
    if earlier then
      answers[n] = id
      return earlier.digest ~= task.digest and { 'conflict', id } or nil
    end
    answers[n] = task.unique and (holders[task.unique] or holder_of(task.unique)) or nil
    if answers[n] then
      return
    end
    if task.after then
      preload(task.after)
      for _, parent in ipairs(task.after) do
        local state = planned[parent] and (doomed[parent] and 'failed' or 'open') or graph.state_of(parent)
        if not state then
          return { 'orphan', lane.name, parent }
        end
        doomed[id] = doomed[id] or (state == 'failed' and not task.runs_after_failure)
      end
      answers[n] = id
    end
    if task.unique and not doomed[id] then
      holders[task.unique] = id
    end
    fresh[n], planned[id] = task, task
  end

  for n = 1, #inserts do
    local refusal = not buried[n] and consider(n, inserts[n])
    if refusal then
      return nil, nil, refusal
    end
  end
  return fresh, answers
end

-- Stores all of the drafts or none. Returns the ids that answer them, by position; or a refusal, second.
local function enqueue(inserts)
  local fresh, answers, refusal = plan(inserts)
  if refusal then
    return nil, refusal
  end
  for n = 1, #inserts do
    local task = fresh[n]
    if task then
      insert(task)
      set_bytes(task, 'payload', inserts[n][PAYLOAD])
      if task.spec then
        set_bytes(task, 'spec', task.spec)
        task.spec = nil
      end
      if task.limits then
        limits.join(task, true)
      end
      if task.after then
        transitions.follow_edges(task, transitions.rebuild_edges(task, {}))
      else
        transitions.schedule(task)
      end
    end
  end
  return answers
end
