-- The fast insert, for a batch whose tasks all pass `allows_fast_insert_with_labels` in core/fast_paths.py.
-- It stores what enqueue.lua would, without loading the general code or making a table for each task.
--#include new_members

-- The fields of a new task, as `wire.inserts` sends them.
local ID <const> = 1
local NAME <const> = 2
local QUEUE <const> = 3
local PAYLOAD <const> = 4
local PRIORITY <const> = 5
local ORIGIN <const> = 6
local PLAIN <const> = 7
local OPTIONS <const> = 8

-- Returns false, with nothing written, unless the tasks are all in one lane and their ids are all new.
local function fast_enqueue(inserts)
  local count, first = #inserts, inserts[1]
  if count == 0 or count > CHUNK then
    return false
  end
  local name, queue, seq, best, best_rank = first[NAME], first[QUEUE], meta.seq, nil, NONE
  local lane, ids, seen, specs, by_label = pair(queue, name), {}, {}, {}, nil
  local states, payloads, live, ready = small_array(), small_array(), small_array(), small_array()
  local check_tombstones = meta.tombstones_until >= now
  for n = 1, count do
    local params = inserts[n]
    local id, payload, options = params[ID], params[PAYLOAD], params[OPTIONS]
    local optional, max_attempts, keep, has_spec = '', NONE, NONE, 0
    if params[NAME] ~= name or params[QUEUE] ~= queue or seen[id] then
      return false
    elseif check_tombstones and call('HEXISTS', NS .. 'tombstones', tombstone_of(id, params[ORIGIN])) == 1 then
      return false
    elseif options then
      optional = (options.digest or options.labels) and pack({ digest = options.digest, labels = options.labels }) or ''
      max_attempts, keep = options.max_attempts or NONE, options.keep or NONE
      if options.spec then
        local size = #specs
        specs[size + 1], specs[size + 2], has_spec = id, options.spec, 1
      end
    end
    local rank = TOP_RANK - params[PRIORITY]
    seq = seq + 1
    -- Each array holds a command's arguments in pairs: field and value, or score and member.
    local a, b = 2 * n - 1, 2 * n
    ids[n], seen[id] = id, true
    states[a], payloads[a], live[a], ready[a] = id, id, format('%d', seq), '0'
    states[b] = spack(
      BASE, NEW, #payload, 1, seq, now, max_attempts, keep, has_spec, #lane, lane, #optional, optional,
      now, params[ORIGIN], params[PRIORITY]
    )
    payloads[b], live[b], ready[b] = payload, id, spack(READY_MEMBER, rank, 1, now, seq, #payload, 0, '', #id, id)
    for at = 1, options and options.labels and #options.labels or 0 do
      by_label = by_label or {}
      local label = options.labels[at]
      local members = by_label[label] or {}
      local size = #members
      by_label[label], members[size + 1], members[size + 2] = members, live[a], id
    end
    if rank < best_rank then
      best, best_rank = ready[b], rank
    end
  end
  for _, known in ipairs(call('HMGET', TASKS, unpack(ids))) do
    if known then
      return false
    end
  end

  call('HSET', TASKS, unpack(states))
  call('HSET', NS .. 'payload', unpack(payloads))
  if specs[1] then
    call('HSET', NS .. 'spec', unpack(specs))
  end
  call('ZADD', NS .. 'is:live:' .. lane, unpack(live))
  if by_label then
    for label, members in pairs(by_label) do
      call('ZADD', NS .. 'label:' .. label, unpack(members))
    end
  end
  add_new_members(queue, name, lane, count, best, unpack(ready))
  return true
end
