-- Whose turn it is. The arithmetic repeats core/rotation.py.
--
-- A subscription or a limit keeps its cursors in an array, the most recently moved first. Each is the array
-- {rank, round, fair hash, starts taken}.
--#include on_demand
--#include prelude

local rotation = on_demand({}, function(rotation)
  local floor, weights, has_shares = math.floor, { [''] = 1 }, nil

  function rotation.weight(fair)
    if has_shares == nil and fair ~= '' then
      has_shares = call('EXISTS', NS .. 'weights') == 1
    end
    if has_shares and not weights[fair] then
      weights[fair] = tonumber(call('HGET', NS .. 'weights', fair)) or 1
    end
    return weights[fair] or 1
  end

  local function starts(weight, round, hash)
    round = round + hash % 1000
    return floor((round + 1) * weight) - floor(round * weight)
  end

  -- The round, fair hash and starts taken of the cursor for this rank, and its index if it is kept.
  local function cursor(cursors, rank)
    for n = 1, cursors and #cursors or 0 do
      local found = cursors[n]
      if found[1] == rank then
        return found[2], found[3], found[4], n
      end
    end
    return 0, 0, 1
  end
  rotation.cursor = cursor

  -- The round of the key's next start, and how many starts it will then have had in that round.
  local function next_turn(cursors, rank, hash, weight)
    local round, current, taken = cursor(cursors, rank)
    if weight == 1 then
      return hash <= current and round + 1 or round, 1
    elseif hash == current and taken < starts(weight, round, hash) then
      return round, taken + 1
    elseif hash <= current then
      round = round + 1
    end
    while starts(weight, round, hash) == 0 do
      round = round + 1
    end
    return round, 1
  end
  rotation.next_turn = next_turn

  -- Moves the cursor in `owner.cursors` past a start of this head. Returns whether it moved.
  function rotation.after_start(owner, head)
    local cursors, rank, group = owner.cursors, head.rank, head.group
    local _, current, _, index = cursor(cursors, rank)
    if current == 0 and group.hash == 0 then
      return false
    end
    local round, taken = next_turn(cursors, rank, group.hash, rotation.weight(group.fair))
    if index == 1 then
      local latest = cursors[1]
      latest[2], latest[3], latest[4] = round, group.hash, taken
      return true
    end
    cursors = cursors or { nil }
    for n = index or min(#cursors + 1, $MAX_CURSORS), 2, -1 do
      cursors[n] = cursors[n - 1]
    end
    owner.cursors, cursors[1] = cursors, { rank, round, group.hash, taken }
    return true
  end
end)
