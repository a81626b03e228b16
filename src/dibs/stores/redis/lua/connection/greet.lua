-- Checks a new connection's server and permissions, because a command that the ACL refused in the middle of
-- a script would leave that script half done.
--
-- Keys: none are touched.
-- Arguments: ARGV[1] is the number of replicas that writes wait for.
-- Reply: an empty string. Refuses with 'old' before Redis 7, or with 'forbidden' and a command.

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
