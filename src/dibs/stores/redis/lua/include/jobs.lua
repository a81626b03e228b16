--#include meta
--#include layouts
-- What the plain and the general ways to claim and settle have in common.

-- The tally that counts a run of this length.
local function bucket_of(took)
  return $BUCKET_OF_TOOK
end

-- The clock is a floor, so that fences go on growing after a failover or a crash that lost claims.
local function next_fence()
  return meta.fence < now and now or meta.fence + 1
end

-- A Job, in msgpack spelt out: each B is a type byte. `names` is the name and the queue, packed.
local JOB = '>BBI4c0BI4c0Bi8c0BI4c0c0'

-- The fields of a Job from `spec` on, which most of a batch share. `rest` is those from `after` on, packed.
local function job_suffix(spec, attempt, most, rest)
  most = most ~= NONE and most or $DEFAULT_MAX_ATTEMPTS
  return spack('>BI4c0Bi4Bi8c0', 0xc6, #spec, spec, 0xd2, attempt, 0xd3, most, rest)
end

local function job_piece(id, token, fence, names, payload, suffix)
  return spack(JOB, 0x9d, 0xdb, #id, id, 0xdb, #token, token, 0xd3, fence, names, 0xc6, #payload, payload, suffix)
end

local function wants(request, queue, name)
  return (not request.names or request.names[name]) and (not request.queues or request.queues[queue])
end
