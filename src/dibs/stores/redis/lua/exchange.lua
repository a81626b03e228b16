--#include fast_claim

-- The outcomes come in columns; see wire.py.
local ended, tokens, data, unfinished, renewals, run_maintenance, recover, linger, wanted, undelivered, rewind, recover_until =
  unpack(args, 1, 12)
recover = recover and now <= (recover_until or now)

local function as_claim_request(fields)
  return fields and {
    requester = fields[1], turn = fields[2], worker = fields[3], lease = fields[4], tokens = fields[5],
    names = fields[6], queues = fields[7], again = fields[8], full = fields[9],
    max_bytes = fields[10] or $EXCHANGE_BYTES,
  }
end

local request = as_claim_request(wanted)
meta.request_notification = run_maintenance

-- A Reply, in pieces that the client joins: Lua would hash a long string several times as it grew.
-- Each of `settled`, `renewed` and `records` is packed.
local function answer(settled, renewed, more, jobs, records)
  local next_at = NONE
  if run_maintenance then
    next_at = min(meta.next_wake_at, tonumber(call('ZRANGE', NS .. 'wake:leased', '0', '0', 'WITHSCORES')[2]) or NONE)
  end
  local numbers =
    spack('>c0i8c0i8c0I4', '\163now\211', now, '\167cancels\211', meta.cancels, '\164jobs\221', #jobs)
  local start = '\136\167settled' .. settled .. '\167renewed' .. renewed .. '\167records' .. records
    .. (more and '\164more\195' or '\164more\194')
    .. '\167next_at' .. (next_at ~= NONE and pack(next_at) or '\192') .. numbers
  return { jobs, start }
end

local settled, left = fast_settle(ended, tokens, data, unfinished)
local unusual_work = recover or renewals[1] or undelivered or rewind
local calm = left == 0 and meta.no_pauses_or_marks == 1 and not unusual_work and (not run_maintenance or meta.maintenance_at > now)
if calm then
  local jobs = not request and {} or fast_claim(request)
  if jobs then
    save_meta()
    return answer(settled[1] and pack(settled) or '\144', '\144', false, jobs, '\144')
  end
end

-- An include costs time only from here on.
--#include claim
--#include maintenance

local renewed, more = {}, false
if not calm then
  settle.outcomes(ended, tokens, data, unfinished, settled)
  renewed = settle.renewals(renewals, linger)
  if undelivered then
    claim.renew_undelivered(as_claim_request(undelivered))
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
  if not calm and not paused then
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
return answer(pack(settled), pack(renewed), more or (request ~= nil and marked), jobs or {}, records)
