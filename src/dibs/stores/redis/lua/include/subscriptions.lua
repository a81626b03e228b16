-- What claims ask for. A subscription is kept under its id, so that a claim need not carry its names.
--
-- The hash subscription:ID has a field nNAME for each name, with its max_attempts or 0, and a field qQUEUE for
-- each queue. Its field `state` is a map:
--   by_name, by_queue  Whether it lists names, and whether it lists queues.
--   asked_at           When it last asked, to within a second.
--   cursors            Whose turn it is (see rotation.lua).
--   lanes              How far its list of wanted lanes has got (see wanted_lanes.lua).
--#include wakes

local subscriptions = {}

function subscriptions.find(id)
  local key = NS .. 'subscription:' .. id
  local packed = call('HGET', key, 'state')
  return packed and { id = id, key = key, state = cmsgpack.unpack(packed), changed = false }
end

function subscriptions.create(id, names, queues)
  local key, fields = NS .. 'subscription:' .. id, {}
  for tag, listed in pairs({ n = names or {}, q = queues or {} }) do
    for text, value in pairs(listed) do
      fields[#fields + 1] = tag .. text
      fields[#fields + 1] = format('%d', value)
    end
  end
  for start = 1, #fields, CHUNK do
    call('HSET', key, unpack(fields, start, min(#fields, start + CHUNK - 1)))
  end
  -- The state is written last, so a subscription that has one is whole.
  local subscription = { id = id, key = key, state = { by_name = names ~= nil, by_queue = queues ~= nil } }
  subscriptions.save(subscription)
  return subscription
end

-- Records that the subscription has asked, and writes its state if that has changed.
function subscriptions.save(subscription)
  local state = subscription.state
  if not state.asked_at or now - state.asked_at >= $SECOND or now < state.asked_at then
    state.asked_at, subscription.changed = now, true
    wake_by('subscriptions', now + $DAY)
    call('ZADD', NS .. 'wake:subscriptions', format('%d', state.asked_at + $DAY), subscription.id)
  end
  if subscription.changed then
    call('HSET', subscription.key, 'state', pack(state))
    subscription.changed = false
  end
end

-- For each of up to BATCH_SIZE lanes: false if it is not asked for, or else its name's max_attempts or NONE.
function subscriptions.match(subscription, some_lanes)
  local state, fields, matches, count = subscription.state, small_array(), small_array(), #some_lanes
  local queues_at = state.by_name and count or 0
  for n = 1, queues_at do
    fields[n] = 'n' .. some_lanes[n].name
  end
  for n = 1, state.by_queue and count or 0 do
    fields[queues_at + n] = 'q' .. some_lanes[n].queue
  end
  local found = fields[1] and call('HMGET', subscription.key, unpack(fields))
  for n = 1, count do
    local attempts = not state.by_name and '0' or found[n]
    matches[n] = attempts and (not state.by_queue or found[queues_at + n])
      and (attempts == '0' and NONE or tonumber(attempts))
  end
  return matches
end
