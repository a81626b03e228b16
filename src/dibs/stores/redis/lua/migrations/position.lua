-- Reports how far the store has been migrated, and creates the namespace if it is empty.
--
-- Keys: meta.
-- Arguments: none.
-- Reply: a Position of migrations.py.
--#include migrating

if stored_state then
  return report()
end
--#include meta
save_meta()
return report()
