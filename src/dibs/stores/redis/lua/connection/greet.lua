-- Run on each new connection, without the "#!lua" line that an old server could not read.
-- A command that the ACL refused half-way through a script would leave that script half done.

if not redis.acl_check_cmd then
  return { 'old' }
end
local key = string.sub(KEYS[1], 1, -5) .. 'tasks'
for _, command in ipairs({ $COMMANDS }) do
  local words = {}
  for word in string.gmatch(command, '%S+') do
    words[#words + 1] = word == 'KEY' and key or word
  end
  if not redis.acl_check_cmd(unpack(words)) then
    return { 'forbidden', words[1] }
  end
end
if ARGV[1] ~= '0' and not redis.acl_check_cmd('WAIT', '0', '0') then
  return { 'forbidden', 'WAIT' }
end
return ''
