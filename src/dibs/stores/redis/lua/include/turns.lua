-- Finding the next group: by priority, then by the turn of its fair key, then by due time and seq.
--
-- A **search** merges some indexes of `heads` with the heads that this script has changed in memory. It has a
-- heap of fair keys, in the order of their turns, and each key has a heap of its heads. A part of an index
-- that has not been read is a **range**. It stands in one of those heaps, at the earliest place that any of its
-- heads could have, and is read a page at a time when it comes to the top. So a search reads little more than
-- it takes, however many groups there are.
--#include groups
--#include heap
--#include rotation

-- `room` is how many more tasks the claim can take, which bounds the pages.
local turns = on_demand({ room = 0 }, function(turns)
  local FIRST_PAGE, HASH_END = 8, 2 ^ 47
  local next_turn, weight_of, push, pop = rotation.next_turn, rotation.weight, heap.push, heap.pop

  local function has_earlier_turn(a, b)
    if a.rank ~= b.rank then
      return a.rank < b.rank
    elseif a.round ~= b.round then
      return a.round < b.round
    end
    return a.hash < b.hash
  end

  -- `owner` has the cursors. `holds(group, limit_key)` says whether a group still belongs in the search.
  -- If the caller sets `filter`, that is given the groups of each page, and returns those that the search is to see.
  -- If it sets `abandoned` to a prefix, no more of that index is read.
  function turns.search(owner, holds, limit_key)
    return {
      owner = owner, holds = holds, limit_key = limit_key, turns = { nil }, keys = {}, offered = {}, skipped = 0,
      caught_up = 0,
    }
  end

  function turns.add_index(search, prefix)
    local range = {
      rank = -1, round = 0, hash = 0, prefix = prefix, from = '[' .. prefix, till = '(' .. prefix .. PREFIX_END,
      size = FIRST_PAGE,
    }
    push(search.turns, range, has_earlier_turn)
  end

  -- The heap of heads for the group's fair key at this rank.
  local function heads_of(search, rank, group)
    local keys, hash = search.keys[rank], group.hash
    if not keys then
      keys = {}
      search.keys[rank] = keys
    end
    local key = keys[hash]
    if not key then
      local weight = weight_of(group.fair)
      local round = next_turn(search.owner.cursors, rank, hash, weight)
      key = { nil, nil, rank = rank, round = round, hash = hash, weight = weight }
      keys[hash] = key
      push(search.turns, key, has_earlier_turn)
    end
    return key
  end

  -- Adds the group's present head. One that it had before is dropped when it comes to the top.
  local function offer(search, group)
    local head = group.head
    if head and not search.offered[head] and search.holds(group, search.limit_key) then
      search.offered[head] = true
      push(heads_of(search, head.rank, group), head, precedes)
    end
  end
  turns.offer = offer

  local function bound(prefix, rank, hash)
    return spack('>c0I4I6', prefix, rank, hash)
  end

  -- Adds the range of one rank's hashes from `low` up to `high`. Those below the cursor wait a round.
  local function add_hashes(search, prefix, rank, low, high, size)
    local round, current = rotation.cursor(search.owner.cursors, rank)
    if low < current and current < high then
      add_hashes(search, prefix, rank, current, high, size)
      high = current
    end
    push(search.turns, {
      rank = rank, round = low < current and round + 1 or round, hash = low, high = high, prefix = prefix,
      from = '[' .. bound(prefix, rank, low), till = '(' .. bound(prefix, rank, high), size = size,
    }, has_earlier_turn)
  end

  -- Splits what a page left of its range: the rest of its last key, the rest of that rank, and later ranks.
  local function split(search, range, entry, group, size)
    local prefix, hash = range.prefix, group.hash
    local last = groups.parse(nil, entry, #prefix + TURN_SIZE + 1)
    local rank = last.rank
    push(heads_of(search, rank, group), {
      rank = rank, run_at = last.run_at, seq = last.seq + 0.5, prefix = prefix,
      from = '(' .. entry, till = '(' .. bound(prefix, rank, hash + 1), size = size,
    }, precedes)
    if range.seq then
      return
    end
    add_hashes(search, prefix, rank, hash + 1, range.high or HASH_END, size)
    if not range.high then
      range.rank, range.from = rank + 0.5, '[' .. bound(prefix, rank, HASH_END)
      range.size = size
      push(search.turns, range, has_earlier_turn)
    end
  end

  local function read(search, range)
    if range.prefix == search.abandoned then
      return
    end
    local size = min(range.size, turns.room + 1 + search.skipped)
    local entries = call('ZRANGEBYLEX', HEADS, range.from, range.till, 'LIMIT', '0', scores[size])
    local found = groups.indexed_as(entries, range.prefix)
    if #entries == size then
      split(search, range, entries[size], found[size], min(4 * size, $BATCH_SIZE))
    end
    found = search.filter and search.filter(found) or found
    search.skipped = search.skipped + #entries - #found
    for n = 1, #found do
      offer(search, found[n])
    end
  end

  -- The head whose turn it is, if any. It stays in the search until its group changes.
  function turns.first(search)
    local items = search.turns
    while items[1] do
      local top = items[1]
      local head = top[1]
      if top.prefix then
        pop(items, has_earlier_turn)
        read(search, top)
      elseif not head then
        pop(items, has_earlier_turn)
        search.keys[top.rank][top.hash] = nil
      elseif not head.prefix and not (head.group.head == head and search.holds(head.group, search.limit_key)) then
        pop(top, precedes)
        search.offered[head] = nil
      else
        -- The key's turn moves on when it has had its starts.
        local cursors = search.owner.cursors
        local round = cursors and next_turn(cursors, top.rank, top.hash, top.weight) or top.round
        if round ~= top.round then
          top.round = round
          heap.replace_first(items, top, has_earlier_turn)
        elseif head.prefix then
          pop(top, precedes)
          read(search, head)
        else
          return head
        end
      end
    end
  end

  -- Whether head `a` goes before `b`, by the cursors of `owner`.
  function turns.goes_before(owner, a, b)
    local one, other = a.group, b.group
    if a.rank ~= b.rank or one.hash == other.hash then
      return precedes(a, b)
    end
    local round = next_turn(owner.cursors, a.rank, one.hash, weight_of(one.fair))
    local other_round = next_turn(owner.cursors, b.rank, other.hash, weight_of(other.fair))
    return round < other_round or (round == other_round and one.hash < other.hash)
  end
end)
