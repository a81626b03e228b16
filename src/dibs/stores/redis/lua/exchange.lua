-- A worker's one call: settles outcomes, renews leases, recovers expired ones, does maintenance, brings
-- edges up to date, claims tasks and peeks, in that order. It tries the fast paths first.
--
-- Keys: any in the namespace (see include/prelude.lua).
-- Arguments: the fields of an Exchange (see wire.exchange).
-- Reply: {packed Jobs, start}. The client appends the Jobs to `start`, since Lua is slow to join long
--   strings, and gets [now, settled, renewed, next_at, more, cancels, peeked, recovered, Records, Jobs].
--   Refuses with 'unknown_subscription' if it is sent the id alone of one that it does not have.
--
-- A claim is exclusive because Redis runs one script at a time. The script that finds a task in its group also
-- takes it out and gives it a token, so no other claim can see it in between. From then on, every write for
-- that attempt must carry the token, and recovery clears the token before the task can be claimed again.
--#include fast_settle
--#include fast_claim

-- Outcomes come in columns. `non_completions` has the kind, status and details of each outcome that is not a
-- completion, by position.
local outcome_ids, outcome_tokens, outcome_data, non_completions, renewals, run_maintenance, recover, linger,
  claim_fields, undelivered_fields, limits_to_rewind, recover_until, peek_fields, deletion_slack = unpack(args, 1, 14)
recover = recover and now <= (recover_until or now)

local function as_request(fields)
  return fields and {
    requester = fields[1], turn = fields[2], worker = fields[3], lease = fields[4], tokens = fields[5],
    is_repeat = fields[6], full = fields[7], max_bytes = fields[8], subscription = false,
  }
end

local request = as_request(claim_fields)
if request then
  local id, names_and_queues = claim_fields[9], claim_fields[10]
  request.subscription = subscriptions.find(id)
    or (names_and_queues and subscriptions.create(id, names_and_queues[1], names_and_queues[2]))
  if not request.subscription then
    return { 'unknown_subscription' }
  end
end

-- Writes the subscription and the counters, and returns the reply.
local function finish(settled, renewed, more, peeked, recovered, packed_records, jobs)
  local next_at = NONE
  if request then
    subscriptions.save(request.subscription)
  end
  save_meta(run_maintenance)
  if run_maintenance then
    local first_lease = call('ZRANGE', NS .. 'wake:leased', '0', '0', 'WITHSCORES')
    next_at = min(next_wake_times(deletion_slack), tonumber(first_lease[2]) or NONE, request and meta.review_at or NONE)
  end
  next_at = next_at ~= NONE and next_at or nil
  local values = pack(now, settled, renewed, next_at, more, meta.cancels, peeked, recovered)
  return { jobs, spack('>BI4c0c0BI4', $ARRAY32, 10, values, packed_records, $ARRAY32, #jobs) }
end

local function is_maintenance_due()
  return run_maintenance and select(2, next_wake_times(deletion_slack)) <= now
end

local settled, unsettled_count, to_release = fast_settle(outcome_ids, outcome_tokens, outcome_data, non_completions)
local only_claim_remains = unsettled_count == 0 and not to_release and meta.no_pauses_or_marks == 1
  and not (recover or renewals[1] or undelivered_fields or limits_to_rewind or peek_fields or is_maintenance_due())
if only_claim_remains then
  local jobs = not request and {} or fast_claim.serve(request)
  if jobs then
    return finish(settled, {}, false, nil, nil, EMPTY_ARRAY, jobs)
  end
end

-- Even a module that is never built costs a little (see on_demand.lua), so the general code is included only now.
--#include claim
--#include maintenance

local renewed, more, recovered = {}, false, nil
if unsettled_count > 0 or to_release then
  settle.outcomes(outcome_ids, outcome_tokens, outcome_data, non_completions, settled, to_release or {})
end
if renewals[1] then
  renewed = settle.renewals(renewals, linger)
end
if undelivered_fields then
  claim.renew_undelivered(as_request(undelivered_fields))
end
for n = 1, limits_to_rewind and #limits_to_rewind or 0 do
  limits.rewind(limits_to_rewind[n])
end
if recover then
  recovered = maintenance.recover()
end
local maintained = is_maintenance_due()
if maintained then
  maintenance.run(request and request.subscription.id, #outcome_ids, deletion_slack)
end
if meta.no_pauses_or_marks == 0 or marks.any_added then
  more = edges.settle($BATCH_SIZE + #outcome_ids)
end
lines.advance()

local jobs, claimed_ids, gave_up = not request and {}, nil, false
-- The fast claim reads Redis directly, so it is of use only if no group or limit has changed in memory.
-- After tasks that are not plain, it would probably meet more of them and give up.
if request and not (only_claim_remains or to_release or groups.any_changed or limits.any_changed or has_pauses()) then
  write_out()
  jobs = fast_claim.serve(request)
end
if not jobs then
  jobs, claimed_ids, gave_up = claim.serve(request)
end
write_out()

local records, peeked = EMPTY_ARRAY, nil
if claimed_ids and request.full then
  --#include wire
  records = records_piece(claimed_ids)
end
if peek_fields then
  --#include peek
  peeked = peek(peek_fields[1], peek_fields[2])
end
-- A claim that cancels an expired task leaves edges to settle.
local marked = call('EXISTS', NS .. 'marked') == 1
meta.no_pauses_or_marks = (has_pauses() or marked) and 0 or 1
if maintained then
  maintenance.look_ahead()
  meta.has_edges = call('EXISTS', NS .. 'fanout')
end
return finish(settled, renewed, more or gave_up or (request ~= nil and marked), peeked, recovered, records, jobs)
