-- Lanes as Lua tables, and their running totals.
--#include buffer

local lanes = memo(function(key)
  local queue, name = unpair(key)
  -- The rest are filled in as they are needed. Naming them here saves growing the table.
  return {
    key = key, queue = queue, name = name, tallies = false, wanted = nil, default_attempts = nil, prefix = nil,
    taken = nil,
  }
end)

local function status_index(lane, status)
  -- Queued and running tasks share an index, so that a claim need not touch it.
  return NS .. 'is:' .. ((status == 'queued' or status == 'running') and 'live' or status) .. ':' .. lane.key
end

local function write_tally(lane, what, amount)
  try_call('HINCRBY', NS .. 'tallies:' .. lane.key, what, digits(amount))
end

-- Adds to a running total in memory. It is written early if a Lua number could no longer hold it exactly.
local function tally(lane, what, amount)
  local tallies = lane.tallies or {}
  local before = tallies[what] or 0
  if before + amount >= 2 ^ 53 then
    write_tally(lane, what, before)
    before = 0
  end
  lane.tallies, tallies[what] = tallies, before + amount
end

function deferred.tallies()
  for _, lane in pairs(lanes) do
    if lane.tallies then
      for what, amount in pairs(lane.tallies) do
        if amount ~= 0 then
          write_tally(lane, what, amount)
        end
      end
      lane.tallies = false
    end
  end
end
