-- Maintenance deletes an entry some time after its `wake_at`, so every read leaves out those that have expired.

-- name: named_key_values
-- This and the next two statements return the rowids and sizes of entries, and read no values.
SELECT v.rowid, length(v.value)
FROM json_each(?3) j CROSS JOIN $key_values v ON v.kind = ?1 AND v.name = j.value WHERE v.wake_at > ?2 LIMIT 0 + ?4

-- name: key_values_after
SELECT rowid, length(value) FROM $key_values WHERE kind = ? AND wake_at > ? AND name > ? ORDER BY name LIMIT 0 + ?

-- name: due_key_values
SELECT rowid, length(value) FROM $key_values INDEXED BY $key_value_dues
WHERE kind = ?1 AND due_at <= ?2 AND wake_at > ?2 ORDER BY due_at, name LIMIT 0 + ?3

-- name: next_key_value_due
SELECT due_at FROM $key_values INDEXED BY $key_value_dues
WHERE kind = ?1 AND due_at > ?2 AND wake_at > ?2 ORDER BY due_at LIMIT 1

-- name: key_values_by_rowid
SELECT v.name, v.value, v.version, v.at, v.due_at FROM json_each(?) j CROSS JOIN $key_values v ON v.rowid = j.value

-- name: key_value
SELECT value FROM $key_values WHERE kind = ? AND name = ? AND wake_at > ?

-- name: key_value_version
SELECT version FROM $key_values WHERE kind = ? AND name = ? AND wake_at > ?

-- name: put_key_value
INSERT INTO $key_values (kind, name, version, at, wake_at, value, due_at) VALUES (?, ?, ?, ?, ?, ?, ?)
ON CONFLICT (kind, name) DO UPDATE SET
    version = excluded.version, at = excluded.at, wake_at = excluded.wake_at, value = excluded.value,
    due_at = excluded.due_at

-- name: delete_key_value
DELETE FROM $key_values WHERE kind = ? AND name = ?
