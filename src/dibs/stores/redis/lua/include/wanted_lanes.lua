-- Which lanes the claim in hand wants, and which any claim has asked for lately.
--#include lanes
--#include pauses
--#include subscriptions

local wanted_lanes = on_demand({}, function(wanted_lanes)
  local subscription, recent

  function wanted_lanes.begin(request)
    subscription = request.subscription
  end

  -- Sets `wanted` and `default_attempts` on the lanes that lack them, with one command.
  function wanted_lanes.look_up(some_lanes)
    local unknown = {}
    for n = 1, #some_lanes do
      local lane = some_lanes[n]
      if lane.wanted == nil then
        lane.wanted, unknown[#unknown + 1] = false, lane
      end
    end
    for n, attempts in ipairs(subscriptions.match(subscription, unknown)) do
      local lane = unknown[n]
      lane.default_attempts, lane.wanted = attempts, attempts and not is_paused(lane)
    end
  end

  function wanted_lanes.has(lane)
    if lane.wanted == nil then
      wanted_lanes.look_up({ lane })
    end
    return lane.wanted
  end

  -- Whether the lane is not paused, and this claim or a recent one has asked for it.
  function wanted_lanes.is_served(lane)
    if wanted_lanes.has(lane) or is_paused(lane) then
      return lane.wanted
    elseif lane.served == nil then
      local since = '(' .. digits(now - $ASKED_LATELY + $DAY)
      recent = recent
        or call('ZRANGE', WAKE.subscriptions, '+inf', since, 'BYSCORE', 'REV', 'LIMIT', '0', '$BATCH_SIZE')
      lane.served = false
      for n, other in ipairs(recent) do
        if type(other) == 'string' then
          other = subscriptions.find(other) or subscription
          recent[n] = other
        end
        if subscriptions.match(other, { lane })[1] then
          lane.served = true
          break
        end
      end
    end
    return lane.served
  end

  -- Every lane that the claim wants, or nil if they are more than `most` or not all known yet.
  -- The subscription keeps them in a list. An enqueue adds a lane to the end of `known_lanes`, so each call goes
  -- on from where the last one stopped, for up to `budget` lanes. Any of the `lane_changes` starts it again.
  function wanted_lanes.list(most, budget)
    local state, key = subscription.state, NS .. 'wanted_lanes:' .. subscription.id
    if not state.lanes or state.lanes.lane_changes ~= meta.lane_changes then
      run('UNLINK', key)
      state.lanes, subscription.changed = { seen = 0, wanted = 0, lane_changes = meta.lane_changes }, true
    end
    local progress = state.lanes
    if progress.wanted > most then
      return nil
    end
    local unseen = run('ZRANGE', NS .. 'known_lanes', progress.seen, progress.seen + budget - 1)
    for n = 1, #unseen do
      unseen[n] = lanes[unseen[n]]
    end
    wanted_lanes.look_up(unseen)
    for _, lane in ipairs(unseen) do
      progress.seen, subscription.changed = progress.seen + 1, true
      if lane.wanted then
        progress.wanted = progress.wanted + 1
        write('RPUSH', key, lane.key)
      end
    end
    if #unseen == budget or progress.wanted > most then
      return nil
    end
    local found = run('LRANGE', key, '0', '-1')
    for n = 1, #found do
      found[n] = lanes[found[n]]
    end
    return found
  end
end)
