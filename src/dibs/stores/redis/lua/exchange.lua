--#include claim
--#include upkeep

local outcomes, renewals, demand, tend, recover, linger = unpack(args, 1, 6)

local settled = settle.outcomes(outcomes)
local renewed = settle.renewals(renewals, linger)
if recover then
  upkeep.recover()
end
if tend then
  meta.upkeep = true
  upkeep.tend()
end
local more, ids = edges.settle($STRIDE + #outcomes), {}
if demand then
  local stopped
  ids, stopped = claim.serve(demand)
  more = more or stopped or graph.first_marked() ~= nil
end

return commit(object(
  { now = now, settled = settled, renewed = renewed, more = more, cancels = meta.cancels },
  {
    next_at = pack(upkeep.next_at()),
    jobs = claim.jobs_piece(ids),
    records = records_piece(demand and demand.full and ids or {}),
  }
))
