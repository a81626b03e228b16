--#include plain_claim

local outcomes, renewals, demand, tend, recover, linger = unpack(args, 1, 6)
meta.upkeep = tend

local function answer(settled, renewed, more, jobs, records)
  local lease = tonumber(call('ZRANGE', NS .. 'wake:leased', '0', '0', 'WITHSCORES')[2])
  local next_at = min(meta.next, lease or NONE)
  local values = pack(
    'now', now, 'settled', settled, 'renewed', renewed, 'more', more, 'cancels', meta.cancels,
    'next_at', next_at ~= NONE and next_at or nil, 'records'
  )
  return '\136' .. values .. records .. '\164jobs' .. spack('>BI4', 0xdd, #jobs) .. table.concat(jobs)
end

local settled, all_settled = settle_plain(outcomes)
local calm = all_settled and meta.calm > now and not recover and not renewals[1]
if calm then
  local jobs = not demand and {} or claim_plain(demand)
  if jobs then
    save_meta()
    return answer(settled, {}, false, jobs, '\144')
  end
end

-- An include costs time only from here on.
--#include claim
--#include upkeep

local renewed, more = {}, false
if not calm then
  settle.outcomes(outcomes, settled)
  renewed = settle.renewals(renewals, linger)
  if recover then
    upkeep.recover()
  end
  if tend then
    upkeep.tend()
  end
  more = edges.settle($STRIDE + #outcomes)
end
local paused, jobs, ids = call('EXISTS', NS .. 'pauses') == 1, nil, {}
if demand then
  if not calm and not paused then
    write_out()
    jobs = claim_plain(demand)
  end
  if not jobs then
    local stopped
    ids, stopped = claim.serve(demand, paused)
    jobs, more = claim.job_pieces(ids), more or stopped
  end
end
local marked = graph.first_marked() ~= nil
local records = records_piece(demand and demand.full and ids or {})
write_out()
meta.next, meta.calm = upkeep.next_times()
if paused or marked then
  meta.calm = -NONE
end
save_meta()
return answer(settled, renewed, more or (demand ~= nil and marked), jobs or {}, records)
