-- What the fast and the general ways to claim and settle have in common.
--#include meta
--#include layouts

-- In msgpack.
local EMPTY_ARRAY <const> = '\144'

-- Beyond this, the sum of a batch's durations could pass what a Lua number holds exactly.
local MAX_DURATION <const> = 2 ^ 53 / CHUNK

-- Whether a completion can ignore this optional field.
local function is_simple_field(field)
  return field == 'digest' or field == 'fair' or field == 'fair_hash' or field == 'spawned_by'
    or field == 'labels' or field == 'on_failure' or field == 'has_steps'
end

local function is_simple(optional)
  for field in pairs(optional) do
    if not is_simple_field(field) then
      return false
    end
  end
  return true
end

-- The tally that counts a run of this duration.
local function bucket_of(duration)
  return $RUN_BUCKET
end

-- A fence is never below the time, so fences go on growing after a failover or a crash that lost claims.
local function next_fence()
  return meta.fence < now and now or meta.fence + 1
end

-- The packed fields of a Job from `after` on, for a task or for the map of its optional fields.
local function job_rest(t)
  return pack(
    t.after or {}, t.suspect or false, not t.limits, t.cost or 1, t.has_steps or false, t.fair, t.order, t.debounce
  )
end

-- For a task's packed optional fields: its `job_rest`, or nil if a claim must change them; and `is_simple`.
local function job_options(packed)
  local optional = packed ~= '' and cmsgpack.unpack(packed) or {}
  return not (optional.awaits or optional.wanted) and job_rest(optional) or nil, is_simple(optional)
end

-- The fields of a Job from `spec` on, which most tasks of a batch share. `rest` is those from `after` on,
-- already packed. Jobs are packed by hand, because cmsgpack cannot write bytes as bytes.
local function job_suffix(spec, attempt, max_attempts, rest)
  max_attempts = max_attempts ~= NONE and max_attempts or $DEFAULT_MAX_ATTEMPTS
  return spack('>BI4c0Bi4Bi8c0', $BIN32, #spec, spec, $INT32, attempt, $INT64, max_attempts, rest)
end

-- A packed Job. `names` is the task's name and queue, already packed.
local function job_piece(id, token, fence, names, payload, suffix)
  -- `struct.pack` copies a byte at a time, so a long payload is appended instead.
  local is_short = #payload < 200
  local piece = spack(
    '>BI2BI4c0BI4c0Bi8c0BI4c0c0', $ARRAY16, $JOB_FIELDS, $STR32, #id, id, $STR32, #token, token, $INT64, fence, names,
    $BIN32, #payload, is_short and payload or '', is_short and suffix or ''
  )
  return is_short and piece or piece .. payload .. suffix
end
