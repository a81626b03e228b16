-- The zone map, which docs/internals/operating.md describes.
--
-- A block of seqs may have several rows, so that no enqueue waits for another. Its times are the widest of
-- theirs, and the sum of their `tasks` is how many tasks it has. A row is written in the transaction that
-- stores or deletes those tasks, so every snapshot is exact. Maintenance merges the rows of a block, and
-- deletes them once their sum is zero.

-- Adds `_count` new tasks, which were enqueued at the time `_at`, to the block number `_block`.
CREATE FUNCTION @add_to_block(_block bigint, _at bigint, _count bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    -- At a stricter isolation level, updating a shared row would fail the caller's transaction.
    IF current_setting('transaction_isolation') = 'read committed' THEN
        UPDATE @seq_blocks
        SET earliest = least(earliest, _at), latest = greatest(latest, _at), tasks = tasks + _count
        WHERE ctid = (SELECT ctid FROM @seq_blocks WHERE block = _block LIMIT 1 FOR UPDATE SKIP LOCKED);
    END IF;
    IF NOT FOUND THEN
        INSERT INTO @seq_blocks (block, earliest, latest, tasks) VALUES (_block, _at, _at, _count);
    END IF;
END $$;

-- Adds the new tasks with the `_seqs`, which this call has enqueued, to their blocks.
CREATE FUNCTION @add_to_blocks(_seqs bigint[]) RETURNS void LANGUAGE plpgsql STRICT AS $$
BEGIN
    PERFORM @add_to_block(seq / {SEQ_BLOCK}, @now(), count(*))
    FROM unnest(_seqs) seq GROUP BY seq / {SEQ_BLOCK};
END $$;

-- Returns the blocks of the first `_count` unmerged rows. The block that is still filling is left alone, or
-- a steady flow of enqueues would give every exchange something to merge.
CREATE FUNCTION @unmerged_blocks(_count bigint) RETURNS TABLE (block bigint) LANGUAGE sql STABLE AS $$
    SELECT block FROM @seq_blocks
    WHERE unmerged AND block < (SELECT pg_sequence_last_value('@seq') / {SEQ_BLOCK})
    ORDER BY block LIMIT _count
$$;

-- Replaces the rows of one batch of blocks with one row each, or with none if the block has no tasks.
CREATE FUNCTION @merge_blocks() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _rows tid[];
    _blocks bigint[] := ARRAY(SELECT DISTINCT block FROM @unmerged_blocks({BATCH_SIZE}));
BEGIN
    SELECT array_agg(ctid), array_agg(block) INTO _rows, _blocks
    FROM (SELECT ctid, block FROM @seq_blocks WHERE block = ANY (_blocks) FOR UPDATE SKIP LOCKED) free;
    -- Some of a block's rows can add up to zero and still hold the times of a task. So a block is left for
    -- later if another call holds any of its rows.
    WITH gone AS (
        DELETE FROM @seq_blocks WHERE ctid = ANY (ARRAY(
            SELECT unnest(array_agg(u.address)) FROM unnest(_rows, _blocks) u(address, block)
            GROUP BY u.block HAVING count(*) = (SELECT count(*) FROM @seq_blocks WHERE block = u.block)
        )) RETURNING *
    )
    INSERT INTO @seq_blocks (block, earliest, latest, tasks, unmerged)
    SELECT block, min(earliest), max(latest), sum(tasks), false FROM gone
    GROUP BY block HAVING sum(tasks) > 0;
END $$;

-- Returns the SeqRanges for the period from `_since` until `_until`, and the seqs below `_before`. Any of
-- those may be null. A page covers about 2,000 rows, and always whole blocks.
CREATE FUNCTION @seq_ranges(_since bigint, _until bigint, _before bigint) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _last_seq bigint := coalesce(_before - 1, 9223372036854775807);
    _last bigint := _last_seq / {SEQ_BLOCK};
    _first bigint := (
        SELECT block FROM @seq_blocks WHERE block <= _last
        ORDER BY block DESC OFFSET 4 * {BATCH_SIZE} LIMIT 1
    );
BEGIN
    RETURN json_build_object('before', nullif(_first, 0) * {SEQ_BLOCK}, 'ranges', ARRAY(
        SELECT json_build_array(
            min(block) * {SEQ_BLOCK}, least((max(block) + 1) * {SEQ_BLOCK} - 1, _last_seq)
        ) FROM (
            -- Neighbouring blocks get the same `run`.
            SELECT block, block - row_number() OVER (ORDER BY block) AS run FROM @seq_blocks
            WHERE block BETWEEN coalesce(_first, 0) AND _last AND _last_seq > 0 GROUP BY block
            HAVING sum(tasks) > 0 AND coalesce(max(latest) >= _since, true)
                AND coalesce(min(earliest) < _until, true)
        ) overlapping GROUP BY run ORDER BY run DESC
    ));
END $$;
