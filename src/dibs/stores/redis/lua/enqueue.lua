--#include drafts
--#include reply

local answers, refusal = enqueue(args[1])
if refusal then
  return refusal
end
local pieces = {}
for n = 1, #args[1] do
  pieces[n] = answers[n] and record_piece(indexed(answers[n])) or NIL
end
return commit('\146' .. pack(now) .. list(pieces))
