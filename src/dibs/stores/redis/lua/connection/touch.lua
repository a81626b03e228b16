-- Makes a write that changes nothing, for WAIT to follow. WAIT covers only its own connection's writes, and
-- a resent call that finds its receipt makes none. A replica that has this write has the first try's too.
--
-- Keys: meta.
-- Arguments: none.
-- Reply: nil.

local version = redis.call('HGET', KEYS[1], 'version')
if version then
  redis.call('HSET', KEYS[1], 'version', version)
end
