-- A worker's one call: settles outcomes, renews leases, recovers expired ones, does maintenance, brings
-- edges up to date and claims tasks, in that order. It tries the fast paths first.
--
-- Keys: any in the namespace (see include/prelude.lua).
-- Arguments: the fields of an Exchange (see wire.exchange).
-- Reply: {packed Jobs, start}. The client appends the Jobs to `start`, since Lua is slow to join long
--   strings, and gets [now, settled, renewed, next_at, more, cancels, Records, Jobs].
--#include fast_claim

-- `unfinished` has the kind, status and details of each outcome that is not a completion, by position.
local ended, tokens, data, unfinished, renewals, run_maintenance, recover, linger, wanted, undelivered,
  rewind, recover_until = unpack(args, 1, 12)
recover = recover and now <= (recover_until or now)

local function as_request(fields)
  return fields and {
    requester = fields[1], turn = fields[2], worker = fields[3], lease = fields[4], tokens = fields[5],
    names = fields[6], queues = fields[7], is_repeat = fields[8], full = fields[9], max_bytes = fields[10],
  }
end

local request = as_request(wanted)
meta.request_notification = run_maintenance

local function reply(settled, renewed, more, packed_records, jobs)
  local next_at = NONE
  if run_maintenance then
    local first_lease = call('ZRANGE', NS .. 'wake:leased', '0', '0', 'WITHSCORES')
    next_at = min(meta.next_wake_at, tonumber(first_lease[2]) or NONE)
  end
  local values = pack(now, settled, renewed, next_at ~= NONE and next_at or nil, more, meta.cancels)
  return { jobs, spack('>BI4c0c0BI4', $ARRAY32, 8, values, packed_records, $ARRAY32, #jobs) }
end

local settled, left = fast_settle(ended, tokens, data, unfinished)
local only_claim_left = left == 0 and meta.no_pauses_or_marks == 1
  and not (recover or renewals[1] or undelivered or rewind)
  and (not run_maintenance or meta.maintenance_at > now)
if only_claim_left then
  local jobs = not request and {} or fast_claim(request)
  if jobs then
    save_meta()
    return reply(settled, {}, false, EMPTY_ARRAY, jobs)
  end
end

-- Lua builds an include's functions on every run, so the general code is included only now.
--#include claim
--#include maintenance

local renewed, more = {}, false
if not only_claim_left then
  settle.outcomes(ended, tokens, data, unfinished, settled)
  renewed = settle.renewals(renewals, linger)
  if undelivered then
    claim.renew_undelivered(as_request(undelivered))
  end
  for _, key in ipairs(rewind or {}) do
    limits.rewind(key)
  end
  if recover then
    maintenance.recover()
  end
  if run_maintenance then
    maintenance.run()
  end
  more = edges.settle($BATCH_SIZE + #ended)
end

local paused, jobs, ids = call('EXISTS', NS .. 'pauses') == 1, nil, {}
if request then
  -- The fast claim has not been tried yet. It reads Redis directly, so the buffer is written first.
  if not only_claim_left and not paused then
    write_out()
    jobs = fast_claim(request)
  end
  if not jobs then
    local stopped
    ids, stopped = claim.serve(request, paused)
    jobs, more = claim.job_pieces(ids), more or stopped
  end
end

local marked = graph.first_marked() ~= nil
local records = records_piece(request and request.full and ids or {})
write_out()
meta.no_pauses_or_marks, meta.maintenance_at = (paused or marked) and 0 or 1, -NONE
if run_maintenance then
  meta.next_wake_at, meta.maintenance_at = maintenance.next_times()
  meta.has_edges = call('EXISTS', NS .. 'fanout')
end
save_meta()
return reply(settled, renewed, more or (request ~= nil and marked), records, jobs or {})
