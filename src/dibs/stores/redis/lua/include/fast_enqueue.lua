-- The fast insert, for a batch whose tasks all pass `allows_fast_insert_with_labels` in core/fast_paths.py.
-- It stores what enqueue.lua would, without loading the code for tasks or making a table for each.
--#include new_members
--#include groups
--#include labels
--#include insert_fields

local fast_enqueue
do
  local NO_OPTIONS = {}
  -- The lanes and groups of the batch, each in order and by key. A lane's `live`, a group's `members` and the arrays
  -- below hold a command's arguments in pairs: field and value, or score and member.
  local new_lanes, new_groups = { nil, nil }, small_array()
  local ids, states, payloads, specs, limit_keys = small_array(), small_array(), small_array(), {}, {}

  local function lane_for(params)
    local key = pair(params[QUEUE], params[NAME])
    local lane = new_lanes[key]
    if not lane then
      lane = {
        key = key, queue = params[QUEUE], name = params[NAME], live = small_array(), group_id = pair(key, ''),
        size = 0, prefix = false,
      }
      new_lanes[#new_lanes + 1], new_lanes[key] = lane, lane
    end
    return lane
  end

  local function group_for(lane, options)
    local fair, rules = options.fair, options.limits
    local id = (fair or rules) and groups.id_of({ lane = lane, fair = fair, limits = rules }) or lane.group_id
    local group = new_groups[id]
    if not group then
      group = {
        id = id, lane = lane, hash = options.fair_hash or 0, has_limits = rules, members = { nil, nil }, size = 0,
        best = false, best_rank = NONE, head = false,
      }
      new_groups[#new_groups + 1], new_groups[id] = group, group
    end
    return group
  end

  local function optional_of(options)
    local digest, their_labels, fair, rules = options.digest, options.labels, options.fair, options.limits
    local hash, cost = options.fair_hash, options.cost
    return (digest or their_labels or fair or hash or rules or cost)
      and pack({ digest = digest, labels = their_labels, fair = fair, fair_hash = hash, limits = rules, cost = cost })
      or ''
  end

  -- Packs the tasks, and sorts them into lanes and groups. Returns false if an id is repeated.
  local function gather(inserts)
    local seen, lane, group, last_options, optional = {}, NO_OPTIONS, nil, nil, nil
    for n = 1, #inserts do
      local params = inserts[n]
      local id, payload, options, seq = params[ID], params[PAYLOAD], params[OPTIONS] or NO_OPTIONS, meta.seq + n
      if seen[id] then
        return false
      elseif params[NAME] ~= lane.name or params[QUEUE] ~= lane.queue then
        lane, last_options = lane_for(params), nil
      end
      -- Neighbouring tasks that have no options share these.
      if options ~= last_options then
        group, optional, last_options = group_for(lane, options), optional_of(options), options
      end
      local key, size, rank = lane.key, #payload, TOP_RANK - params[PRIORITY]
      ids[n], seen[id], states[2 * n - 1], payloads[2 * n - 1] = id, true, id, id
      payloads[2 * n], states[2 * n] = payload, spack(
        BASE, NEW, size, params[PLAIN] and 1 or 0, seq, now, options.max_attempts or NONE, options.keep or NONE,
        options.spec and 1 or 0, #key, key, #optional, optional, now, params[ORIGIN], params[PRIORITY]
      )
      if options.spec then
        local at = #specs
        specs[at + 1], specs[at + 2] = id, options.spec
      end
      for at = 1, options.limits and #options.limits or 0 do
        limit_keys[#limit_keys + 1] = options.limits[at][$RULE_KEY]
      end

      local terms = options.cost and spack(TERMS, options.cost, NONE) or ''
      local member = spack(READY_MEMBER, rank, 1, now, seq, size, #terms, terms, #id, id)
      local live, members, in_lane, in_group = lane.live, group.members, lane.size + 2, group.size + 2
      live[in_lane - 1], members[in_group - 1] = format('%d', seq), '0'
      live[in_lane], members[in_group], lane.size, group.size = id, member, in_lane, in_group
      if rank < group.best_rank then
        group.best, group.best_rank = member, rank
      end
    end
    return true
  end

  local function has_any(key, fields)
    local found = call('HMGET', key, unpack(fields))
    for n = 1, #found do
      if found[n] then
        return true
      end
    end
  end

  local function has_tombstone(inserts)
    local fields = small_array()
    for n = 1, #ids do
      fields[n] = tombstone_of(ids[n], inserts[n][ORIGIN])
    end
    return has_any(NS .. 'tombstones', fields)
  end

  -- Reads each group's head, and clears `best` if that stays the head. Returns false if a waiter's might not.
  local function read_heads()
    for n = 1, #new_groups do
      local group = new_groups[n]
      group.head = call('ZRANGE', NS .. 'group:' .. group.id, '0', '0')[1]
      if group.head and not goes_before(group.best_rank, group.head) then
        group.best = false
      elseif group.head and group.has_limits then
        return false
      end
    end
    return true
  end

  local function add_to_group(group)
    local lane = group.lane
    call('ZADD', NS .. 'group:' .. group.id, unpack(group.members))
    if group.best then
      lane.prefix = lane.prefix or lane_prefix(false, lane.queue, lane.name)
      if group.head then
        call('ZREM', HEADS, open_entries(lane.prefix, group.id, group.hash, group.head))
      end
      local open, by_lane = open_entries(lane.prefix, group.id, group.hash, group.best)
      write('ZADD', HEADS, '0', open)
      write('ZADD', HEADS, '0', by_lane)
    end
  end

  -- Returns false, with nothing written, unless the ids are all new and no task would displace the head of a
  -- group that has limits, which may be a waiter.
  function fast_enqueue(inserts)
    if not inserts[1] or #inserts > CHUNK or not gather(inserts) or has_any(TASKS, ids)
      or (meta.tombstones_until >= now and has_tombstone(inserts)) or not read_heads() then
      return false
    end
    call('HSET', TASKS, unpack(states))
    call('HSET', NS .. 'payload', unpack(payloads))
    if specs[1] then
      call('HSET', NS .. 'spec', unpack(specs))
    end
    for n = 1, #new_groups do
      add_to_group(new_groups[n])
    end
    for n = 1, #new_lanes do
      local lane = new_lanes[n]
      call('ZADD', NS .. 'is:live:' .. lane.key, unpack(lane.live))
      -- A lane that has no new head had ready tasks, so it is listed already.
      if lane.prefix then
        call('ZADD', NS .. 'known_lanes', 'NX', lane.live[1], lane.key)
      end
    end
    if limit_keys[2] then
      limits.preload(limit_keys)
    end
    for n = 1, #inserts do
      local options = inserts[n][OPTIONS] or NO_OPTIONS
      if options.limits then
        limits.join(options.limits, true)
      end
      if options.labels then
        labels.add({ id = ids[n], seq = meta.seq + n, labels = options.labels })
      end
    end
    take_seqs(#inserts, now)
    meta.notify = true
    return true
  end
end
