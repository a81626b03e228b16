-- Writes or deletes each key-value entry that has the expected version, and stores the new tasks of those writes.
--
-- Keys: key_values:KIND, key_value_names:KIND, key_values_due:KIND, wake:key_values, receipts, and an enqueue's.
-- Arguments: the KeyValueWrites (see wire.key_value_write).
-- Reply: for each, whether it was made. Refuses with 'conflict' or 'orphan'.
--#include enqueue
--#include history
--#include key_values

local made, accepted, inserts, receipts = {}, {}, {}, {}
for n, change in ipairs(args[1]) do
  local live, stored = key_values.find(change.kind, change.name)
  local version = live and live.version or 0
  local receipt = change.request and history.receipt('key_value:' .. change.request)
  if receipt then
    made[n] = receipt == 'made'
  else
    made[n] = version == change.version or version == (change.expect or version)
    if change.request then
      receipts['key_value:' .. change.request] = made[n] and 'made' or 'refused'
    end
  end
  if made[n] and not receipt and version ~= change.version then
    -- The stored table is reused, so that any fields that a newer dibs has added are kept.
    accepted[#accepted + 1], change.entry = change, stored or { name = change.name }
    for _, params in ipairs(change.inserts) do
      inserts[#inserts + 1] = params
    end
  end
end
if not accepted[1] and not next(receipts) then
  return pack(made)
end

local _, refusal = enqueue(inserts)
if refusal then
  return refusal
end
for key, answer in pairs(receipts) do
  history.put_receipt(key, answer)
end
for _, change in ipairs(accepted) do
  local entry = change.entry
  if change.value then
    entry.value, entry.version, entry.due_at = change.value, change.version, change.due_at
    entry.at, entry.wake_at = now, now + (change.ttl or NONE)
    key_values.put(change.kind, entry)
  else
    key_values.delete(change.kind, change.name)
  end
end
return commit(pack(made))
