-- The sorted set `heads`, which holds every index of groups, so that one command can update them all.
--
-- A member is the prefix of an index and then a head: rank, fair hash, READY_MEMBER and GROUP. All scores are
-- 0, so members sort by their bytes. GROUP is the lane, the fair key or "", and the sorted limit keys, each
-- after its length. Those include the keys of a permit that its tasks want. A group with no fair key and no
-- limits ends after the lane.
--#include prelude
--#include layouts

local HEADS = NS .. 'heads'
-- The prefix of the index of all open groups.
local OPEN <const> = 'o'
-- Sorts after everything that can follow a prefix.
local PREFIX_END <const> = '\255\255\255\255\255'
-- The size of the rank and the fair hash.
local TURN_SIZE <const> = 10

-- The prefix of a lane's open groups, or its closed ones. The name is first, since a peek asks by name.
local function lane_prefix(closed, queue, name)
  return (closed and 'c' or 'l') .. pair(name, pair(queue, ''))
end

local function head_entry(member, hash, group_id)
  -- The format c4 takes only the member's first four bytes, which are its rank.
  return spack('>c4I6c0c0', member, hash, member, group_id)
end
