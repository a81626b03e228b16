-- How tasks and the members of indexes are packed, as formats for Redis's `struct` library.
-- B is a byte, d a double, i and I an integer of so many bytes, and s a string that ends with a zero.
-- I4c0 is a string after its length, and x is a byte to skip.
--
-- A task is stored as [COMPLETION] [STATE] BASE, so a first claim and the fast completion each only put
-- one part in front. The first byte of each part is its form:
--   NEW        A BASE. With nothing in front, the task is ready and has never been claimed.
--   FIRST_RUN  The STATE of a plain task on its first claim, whose optional fields a completion can ignore.
--   GENERAL    Any other STATE.
--   COMPLETED  A COMPLETION.
-- A task is plain if it has no parents, limits or line. `is_plain` in core/fast_paths.py decides that.
local FIRST_RUN <const> = 2
local GENERAL <const> = 3
local COMPLETED <const> = 4
local NEW <const> = 5
-- NEW, the payload's size, whether it is plain, seq, run_at, max_attempts, keep, has_spec and lane.
local BASE_START <const> = '<BI4BddddBI4c0'
-- The same, then the optional fields as a msgpack map, created_at, origin and priority.
local BASE <const> = '<BI4BddddBI4c0I4c0ddi4'
-- FIRST_RUN or GENERAL, fence and token.
local CLAIM <const> = '<BdI4c0'
-- Status, place, worker, attempts, claims, wake_at, started_at, finished_at, lease, and the max_attempts
-- that the claim gave to a task that had none.
local ATTEMPT <const> = '<ssI4c0i4i4ddddd'
-- A CLAIM and then an ATTEMPT.
local STATE <const> = '<BdI4c0ssI4c0i4i4ddddd'
-- COMPLETED, finished_at, and the result if it is so short that a hash field would cost more than it holds.
local COMPLETION <const> = '<BdBc0'

-- A task's rank is this number less its priority, so that the highest priority sorts first.
local TOP_RANK <const> = 2 ^ 31 - 1
-- Rank, 0 for a due time before 1970 or else 1, run_at and seq, so the bytes sort in the order of claims.
-- Then comes all that a claim needs in order to choose a task without reading it: the payload's size, the
-- TERMS, which are empty for a task that costs 1 and never expires, and the id.
local READY_MEMBER <const> = '>I4Bi8I7I4Bc0I2c0'
-- The cost and the time of expiry. If the task wants a permit, the cost of that follows, and then a byte for each
-- of the permit's limits, with its place among the keys of the task's group.
local TERMS <const> = '>dd'
-- Where the id starts in a READY_MEMBER that has no TERMS.
local READY_ID_AT <const> = 28
-- Seq and id.
local WAKE_MEMBER <const> = '>i8c0'
