-- A binary heap in an array, whose first item is the one that comes `before` all others.
--#include on_demand

local heap = on_demand({}, function(heap)
  function heap.push(items, item, before)
    local at = #items + 1
    while at > 1 do
      local parent = (at - at % 2) / 2
      if not before(item, items[parent]) then
        break
      end
      items[at], at = items[parent], parent
    end
    items[at] = item
  end

  -- Puts an item in the place of the first, and moves it down to where it belongs.
  function heap.replace_first(items, item, before)
    local at, child, size = 1, 2, #items
    while child <= size do
      if child < size and before(items[child + 1], items[child]) then
        child = child + 1
      end
      if not before(items[child], item) then
        break
      end
      items[at], at, child = items[child], child, 2 * child
    end
    items[at] = item
  end

  function heap.pop(items, before)
    local size = #items
    local last = items[size]
    items[size] = nil
    if size > 1 then
      heap.replace_first(items, last, before)
    end
  end
end)
