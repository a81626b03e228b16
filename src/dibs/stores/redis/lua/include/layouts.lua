-- How tasks and the members of indexes are packed, as formats for Redis's `struct` library.
-- B is a byte, d a double, i and I an integer of so many bytes, and s a string that ends with a zero.
-- I4c0 is a string after its length, and x is a byte to skip.
--
-- A task is stored as [COMPLETION] [STATE] BASE, so the fast claim and the fast completion each only put
-- one part in front. The first byte of each part is its form:
--   NEW        A BASE. With nothing in front, the task is ready and the fast claim may take it.
--   FIRST_RUN  The STATE of a task on its first claim, which the fast completion may end.
--   GENERAL    Any other STATE.
--   COMPLETED  A COMPLETION.
local FIRST_RUN, GENERAL, COMPLETED, NEW = 2, 3, 4, 5
-- NEW, the payload's size, seq, run_at, max_attempts, keep, has_spec and lane.
local BASE_START = '<BI4ddddBI4c0'
-- The same, then the optional fields as a msgpack map, created_at, origin, priority and plain.
local BASE = '<BI4ddddBI4c0I4c0ddi4B'
-- FIRST_RUN or GENERAL, fence and token.
local CLAIM = '<BdI4c0'
-- Status, place, worker, attempts, claims, wake_at, started_at, finished_at, lease, and the max_attempts
-- that the claim gave to a task that had none.
local ATTEMPT = '<ssI4c0i4i4ddddd'
local STATE = CLAIM .. ATTEMPT
-- COMPLETED, finished_at, and the result if it is so short that a hash field would cost more than it holds.
local COMPLETION = '<BdBc0'

-- 0 for a due time before 1970 or else 1, run_at, seq and id. The bytes sort by due time and then by seq.
local READY_MEMBER = '>Bi8i8c0'
-- Seq and id, so it is also the end of a READY_MEMBER. That starts at this byte, and the id at the next.
local WAKE_MEMBER = '>i8c0'
local READY_SEQ_AT, READY_ID_AT = 10, 18
