-- name: note_block
-- Takes a block's lowest and highest seq. A migration may have noted the block before it was full.
INSERT OR REPLACE INTO $zone_map (lowest_seq, earliest, latest)
SELECT ?1, earliest, latest FROM (
    SELECT min(created_at) AS earliest, max(created_at) AS latest FROM $tasks WHERE seq BETWEEN ?1 AND ?2
) WHERE earliest IS NOT NULL

-- name: delete_block_if_empty
DELETE FROM $zone_map WHERE lowest_seq = ?1 AND NOT EXISTS (SELECT 1 FROM $tasks WHERE seq BETWEEN ?1 AND ?2)

-- name: blocks_in_period
-- Looks at up to ?4 blocks that start below ?3. Returns how many, the last, and those that overlap [?1, ?2).
SELECT count(*), min(lowest_seq), json_group_array(lowest_seq) FILTER (WHERE latest >= ?1 AND earliest < ?2)
FROM (
    SELECT lowest_seq, earliest, latest FROM $zone_map WHERE lowest_seq < ?3 ORDER BY lowest_seq DESC LIMIT 0 + ?4
)

-- name: newest_in_period
-- The seqs from ?4 up and below ?3 of the tasks that were enqueued in [?1, ?2).
SELECT json_group_array(seq) FROM (
    SELECT seq, created_at FROM $tasks WHERE seq >= ?4 UNION ALL SELECT seq, created_at FROM $insert_buffer
) WHERE seq < ?3 AND created_at >= ?1 AND created_at < ?2
