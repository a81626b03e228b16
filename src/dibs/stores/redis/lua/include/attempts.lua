--#include head
-- What the plain and the general ways to claim and settle have in common.

-- A Job, in msgpack spelt out: each B is a type byte.
local JOB = '>BBI4c0BI4c0Bi8c0BI4c0BI4c0Bi4Bi8c0'
local BOUNDS = { $RUN_BUCKETS }

local function bucket_of(took)
  local bucket = 0
  while bucket < #BOUNDS and took > BOUNDS[bucket + 1] do
    bucket = bucket + 1
  end
  return bucket
end

-- The clock is a floor, so that fences go on growing after a failover or a crash that lost claims.
local function next_fence()
  local fence = meta.fence + 1
  meta.fence = fence > now and fence or now
  return meta.fence
end

-- `names` is the name and the queue, and `rest` the fields from `after` on, both packed.
local function job_piece(id, token, fence, names, payload, spec, attempt, most, rest)
  payload, spec = payload or '', spec or ''
  return spack(
    JOB, 0x9d, 0xdb, #id, id, 0xdb, #token, token, 0xd3, fence, names, 0xc6, #payload, payload,
    0xc6, #spec, spec, 0xd2, attempt, 0xd3, most ~= NONE and most or $DEFAULT_MAX_ATTEMPTS, rest
  )
end

local function wants(demand, queue, name)
  return (not demand.names or demand.names[name]) and (not demand.queues or demand.queues[queue])
end
