--#include claim
--#include upkeep

local outcomes, renewals, demand, tend, recover, linger = unpack(args, 1, 6)

local function preload_for(items)
  local ids = {}
  for n = 1, #items do
    ids[n] = items[n][1]
  end
  preload(ids)
end

local settled, renewed = {}, {}
preload_for(outcomes)
for n = 1, #outcomes do
  settled[n] = settle.outcome(unpack(outcomes[n], 1, 6))
end
preload_for(renewals)
for n, renewal in ipairs(renewals) do
  renewed[n] = settle.renew(renewal[1], renewal[2], renewal[3], linger)
end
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
