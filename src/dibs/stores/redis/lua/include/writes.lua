-- Applying what a running handler has to store. Only permits and `unwatch` read or write the task itself.
--#include attempts
--#include graph
--#include history
--#include logs
--#include permits
--#include steps

local writes = {}
-- The fields of a Write, as `wire.write` sends them. Those that are empty are nil.
local WRITE_ID <const> = 1
local WRITE_TOKEN <const> = 2
local WRITE_STEPS <const> = 3
local WRITE_LINES <const> = 4
local WRITE_APPENDS <const> = 5
local WRITE_PROGRESS <const> = 6
local WRITE_REST <const> = 7

do
  local NOTHING = {}

  -- The Verdict for a Write whose task is stored as `packed`. A token that holds is found without decoding it.
  function writes.check(one, packed)
    local id, token = one[WRITE_ID], one[WRITE_TOKEN]
    local intact, form, _, current, _, place = pcall(sunpack, '<BdI4c0ss', packed)
    if intact and (form == FIRST_RUN or form == GENERAL) and place == 'leased' and current == token then
      return 'ok'
    end
    remember_task(id, packed)
    if token or not tasks[id] then
      return check_token(id, token)
    end
    local rest = one[WRITE_REST] or NOTHING
    return ((one[WRITE_STEPS] and tasks[id].fence > 0) or rest.acquire or rest.release) and 'wrong_state' or 'ok'
  end

  local function apply_to_task(id, rest)
    local granted = rest.acquire and {}
    if rest.unwatch then
      graph.unwatch(must_find(id), rest.unwatch)
      save(tasks[id])
    end
    for _, correction in ipairs(rest.corrections or NOTHING) do
      limits.correct(correction[1], correction[2])
    end
    for _, step in ipairs(rest.release or NOTHING) do
      permits.release(must_find(id), step)
    end
    for n, permit in ipairs(rest.acquire or NOTHING) do
      granted[n] = permits.acquire(must_find(id), permit)
    end
    return granted
  end

  -- Returns the steps that existed already, and the answer for each permit. Each is nil if it would be empty.
  function writes.apply(one, aliases)
    local id, new_steps, appends, rest = one[WRITE_ID], one[WRITE_STEPS], one[WRITE_APPENDS], one[WRITE_REST]
    local existing
    if one[WRITE_LINES] then
      history.add_lines(id, one[WRITE_LINES])
    end
    if one[WRITE_PROGRESS] then
      write('HSET', BYTES.progress, id, one[WRITE_PROGRESS])
    end
    for n = 1, appends and #appends or 0, 2 do
      logs.append(logs.open(pair(id, appends[n]), now - 1), appends[n + 1], now)
    end
    if rest and rest.forget then
      steps.forget(id, rest.forget)
    end
    for n = 1, new_steps and #new_steps or 0 do
      local name, value, info, at = unpack(new_steps[n], 1, 4)
      local step = { name = name, value = value, at = at or now, info = info, aliases = aliases, position = nil }
      if not steps.add(id, step) then
        existing = existing or {}
        existing[#existing + 1] = steps.find(id, name)
      end
    end
    if new_steps and not one[WRITE_TOKEN] then
      -- No attempt will end before its first claim, which is when this is usually set.
      tasks[id].has_steps = steps.any(id)
      save(tasks[id])
    end
    return existing, rest and apply_to_task(id, rest)
  end
end
