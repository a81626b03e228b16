--#include plain_enqueue

if enqueue_plain(args[1]) then
  save_meta()
  return now
end

-- An include costs time only from here on.
--#include drafts

local answers, refusal = enqueue(args[1])
if refusal then
  return refusal
elseif not next(answers) then
  return commit(now)
end
--#include reply

local pieces = {}
for n = 1, #args[1] do
  pieces[n] = answers[n] and record_piece(indexed(answers[n])) or NIL
end
return commit(list({ pack(now), list(pieces) }))
