-- A write that changes nothing. WAIT waits only for its own connection's writes, and a resent call that
-- finds its receipt makes none. A replica that has this write has the first try's too.

local version = redis.call('HGET', KEYS[1], 'version')
if version then
  redis.call('HSET', KEYS[1], 'version', version)
end
