-- Cancels, replays or deletes tasks, until it has done CHANGE_ROWS of work. A resend gets the first reply.
--
-- Keys: any in the namespace (see include/prelude.lua).
-- Arguments: request id, Action, task ids, the reason for a cancellation, the filters status and
--   older_than, and whether a cancellation is for descendants too.
-- Reply: a Verdict for each task that it reached.
--#include edges
--#include changes
--#include deletion

local request, action, ids, reason, status, older_than, descendants = unpack(args, 1, 7)

local function replay(task)
  if task.status ~= 'completed' then
    return edges.restart(task, 'replayed', action == 'replay_fresh')
  end
  for _, child in ipairs(graph.children(task.id)) do
    if must_find(child).place ~= 'final' then
      return 'needed'
    end
  end
  -- Only the task itself records its completion, so that is copied to the history before the task is reset.
  return edges.restart(task, 'replayed', true, history.ending(task, task.finished_at or now, 'completed'))
end

-- The verdict, and the work done in rows if there was any beyond the task and its `after`.
local function change(task)
  if not task then
    return 'missing'
  elseif status and task.status ~= status then
    return 'skipped'
  elseif older_than and (not task.finished_at or now - task.finished_at < older_than) then
    return 'skipped'
  end
  if descendants and action == 'cancel' and not task.cancels_spawned then
    task.cancels_spawned = true
    save(task)
  end
  if (task.place == 'final') == (action == 'cancel') then
    return 'wrong_state'
  elseif action == 'cancel' then
    changes.cancel(task, 'cancelled', reason)
    return 'ok'
  elseif action == 'delete' then
    return deletion.delete(task)
  end
  local gathered = run('ZCARD', NS .. 'gathered:' .. task.id)
  return replay(task), gathered
end

local receipt = history.receipt('change:' .. request)
if receipt then
  return receipt
end
local verdicts, budget = {}, $CHANGE_ROWS
for n, id in ipairs(ids) do
  local task = find(id)
  local verdict, work = change(task)
  verdicts[n], budget = verdict, budget - 1 - (work or 0) - (task and task.after and #task.after or 0)
  if budget <= 0 then
    break
  end
end
history.put_receipt('change:' .. request, pack(verdicts))
edges.settle($BATCH_SIZE)
return commit(pack(verdicts))
