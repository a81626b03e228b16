-- How a limit's state is stored (see limits.lua). Each start and end of a task rewrites it, and a msgpack map would
-- be slower to read and write.

-- The rule's concurrency, rate, per and burst; used, tokens, at, held_until and users; open, closed, backlog and
-- review_at; and the number of CURSORs that follow. Any other fields are in a msgpack map after those.
local LIMIT <const> = '<dddddddddI4I4I4dB'
local CURSOR <const> = '<dddd'

local function unpack_limit(key, packed)
  local concurrency, rate, per, burst, used, tokens, at, held_until, users, open, closed, backlog, review_at, cursors,
    next_at = sunpack(LIMIT, packed)
  local state = {
    rule = { key, concurrency, rate, per, burst }, used = used, tokens = tokens, at = at, held_until = held_until,
    users = users, open = open > 0 and open or nil, closed = closed > 0 and closed or nil,
    backlog = backlog > 0 and backlog or nil, review_at = review_at ~= NONE and review_at or nil,
    cursors = cursors > 0 and { nil } or nil,
  }
  for n = 1, cursors do
    local rank, round, hash, taken
    rank, round, hash, taken, next_at = sunpack(CURSOR, packed, next_at)
    state.cursors[n] = { rank, round, hash, taken }
  end
  if next_at <= #packed then
    -- The map is kept, so that any fields that a newer dibs has put in it are written back.
    state.others = cmsgpack.unpack(string.sub(packed, next_at))
    state.override, state.declared = state.others.override, state.others.declared
  end
  return state
end

local function pack_limit(state)
  local rule, cursors, others = state.rule, state.cursors, state.others or (state.override and {})
  local packed = spack(
    LIMIT, rule[$RULE_CONCURRENCY], rule[$RULE_RATE], rule[$RULE_PER], rule[$RULE_BURST], state.used, state.tokens,
    state.at, state.held_until, state.users, state.open or 0, state.closed or 0, state.backlog or 0,
    state.review_at or NONE, cursors and #cursors or 0
  )
  for n = 1, cursors and #cursors or 0 do
    packed = packed .. spack(CURSOR, unpack(cursors[n]))
  end
  if others then
    others.override, others.declared = state.override, state.declared
  end
  return others and next(others) and packed .. pack(others) or packed
end
