-- Failure hooks: the task that is stored by the script that makes a dead letter. This repeats core/hooks.py.
--#include tasks

local hooks = on_demand({}, function(hooks)
  -- The hook in a key-value entry, or nil. An error would keep the script's outcomes from being recorded.
  local function hook_of_handler(name)
    local packed = call('HGET', NS .. 'key_values:$HOOKS', name)
    local entry = packed and cmsgpack.unpack(packed)
    local readable, hook = pcall(cjson.decode, entry and entry.wake_at > now and entry.value)
    if readable and type(hook) == 'table' and type(hook[1]) == 'string' and type(hook[2] or '') == 'string'
      and type(hook[3] or 0) == 'number' and math.abs(hook[3] or 0) <= TOP_RANK then
      return hook
    end
  end

  -- cjson also escapes "/" and DEL, which would give other bytes than the other stores do.
  local function json_string(text)
    return '"' .. string.gsub(text, '[%z\1-\31"\\]', function(character)
      return string.sub(cjson.encode(character), 2, -2)
    end) .. '"'
  end

  local function failure_payload(dead)
    local failure = run('HGET', BYTES.error, dead.id)
    return '{"failure":{"task_id":"' .. dead.id .. '","name":' .. json_string(dead.lane.name) .. ',"payload":'
      .. (run('HGET', BYTES.payload, dead.id) or '') .. ',"error":'
      .. ((not failure or failure == '$LOST') and [[$LOST_AS_JSON]] or failure) .. '}}'
  end

  -- Stores the hook's task for this dead letter, if it has one, and returns it for the caller to schedule.
  function hooks.insert_for(dead)
    local hook = dead.on_failure or hook_of_handler(dead.lane.name)
    if not hook then
      return nil
    end
    -- Lua's random numbers repeat. No two hooks share a seq, and the time sets them apart from another store's.
    local id = string.sub(redis.sha1hex(spack('>ddc0', meta.seq, now, NS .. dead.id)), 1, 32)
    local task = {
      id = id, lane = lanes[pair(hook[2] or 'default', hook[1])], status = 'queued', priority = hook[3] or 0,
      run_at = now, created_at = now, origin = 0, plain = true, attempts = 0, claims = 0, fence = 0, lease = 0,
      cost = 1, open_edges = 0, failed_edges = 0, fair = dead.fair, fair_hash = dead.fair_hash,
    }
    insert(task)
    set_bytes(task, 'payload', failure_payload(dead))
    return task
  end
end)
