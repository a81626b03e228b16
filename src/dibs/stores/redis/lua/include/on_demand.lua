-- Modules that are built when they are first used.
--
-- Redis keeps nothing of a script between runs, so each run creates every function that it defines. A run uses few
-- of them, and creating them all would cost more than the work of a small batch.
--
-- `on_demand(fields, build)` returns the table `fields`. The first read of a field that it lacks calls
-- `build(fields)`, which adds the rest. So a caller that may have nothing for a module to do checks that first.
local on_demand
do
  local UNBUILT = {
    __index = function(module, name)
      setmetatable(module, nil)[1](module)
      return module[name]
    end,
  }

  function on_demand(fields, build)
    fields[1] = build
    return setmetatable(fields, UNBUILT)
  end
end
