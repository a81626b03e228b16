-- Beginning a new run of a final task, for an operator or because its failed parent has been replayed.

-- Takes back the unique string of the final task `_id`. Returns false if an uncommitted task has it.
CREATE FUNCTION @retake_unique(_id text) RETURNS bool LANGUAGE plpgsql SET lock_timeout = 50 AS $$
BEGIN
    UPDATE @tasks SET place = 'blocked' WHERE id = _id;
    RETURN true;
EXCEPTION WHEN unique_violation OR lock_not_available THEN
    RETURN false;
END $$;

-- Makes the locked, final task `t` wait for a new run, with an entry of `_kind`, and if `_fresh` without its
-- steps. Returns the Verdict. If that is 'ok', the caller goes on to `resume` it.
CREATE FUNCTION @reset(t @tasks, _kind text, _fresh bool) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    _states text[] := ARRAY(SELECT coalesce(@parent_state(p), 'gone') FROM unnest(t.parents) p);
    _line text := @debounce_line(t.name, t.debounce);
BEGIN
    IF @holder(t.uniq) IS NOT NULL THEN
        RETURN 'unique_taken';
    -- Whoever has the enqueue key is adding to the line, or starting its pending task.
    ELSIF _line IS NOT NULL AND NOT @try_lock_keys(ARRAY[@enqueue_key(_line)]) THEN
        RETURN 'successor_pending';
    ELSIF _line IS NOT NULL AND EXISTS (SELECT FROM @unstarted_in(_line)) THEN
        RETURN 'successor_pending';
    ELSIF 'gone' = ANY (_states) THEN
        RETURN 'parent_gone';
    ELSIF 'failed' = ANY (_states) AND NOT t.runs_after_failure THEN
        RETURN 'parent_failed';
    ELSIF t.uniq IS NOT NULL AND NOT @retake_unique(t.id) THEN
        RETURN 'unique_taken';
    END IF;
    IF _fresh THEN
        DELETE FROM @steps WHERE task = t.id;
        PERFORM @drop_logs(ARRAY[t.id]);
    END IF;
    IF t.order_position IS NOT NULL THEN
        DELETE FROM @labels WHERE label = {BLOCKING} AND seq = t.seq;
    END IF;
    -- A completion is recorded only on the task, so copy it to the history before the task is reset.
    IF t.status = 'completed' THEN
        PERFORM @append_entry(
            t.id, coalesce(t.finished_at, @now()), 'completed', NULL,
            t.attempts, t.worker, t.started_at, t.token
        );
    END IF;
    UPDATE @tasks SET
        status = 'waiting', place = 'blocked', wake_at = NULL, attempts = 0, claims = 0, replayed = true,
        started_at = NULL, finished_at = NULL, worker = NULL, token = NULL, stopped_by = NULL, result = NULL,
        error = NULL, progress = NULL, cancels_spawned = false,
        debounce_position = @join_debounce_line(_line, seq, id),
        -- A dependent that never ran keeps the delay it was given; an operator's replay means now.
        run_at = CASE WHEN _kind = 'replayed' THEN @now() ELSE run_at END
    WHERE id = t.id;
    PERFORM @append_entry(t.id, @now(), _kind, NULL), @count(t.queue, t.name, t.status, -1),
        @count(t.queue, t.name, 'waiting', 1),
        @note_open_parents(@rebuild_edges(t, CASE WHEN NOT _fresh THEN @gathered(t.id) END));
    RETURN 'ok';
END $$;

-- Gives the tasks `_ids`, which have been reset, back to their limits, and queues those with no open edge.
CREATE FUNCTION @resume(_ids text[]) RETURNS void LANGUAGE plpgsql STRICT AS $$
BEGIN
    PERFORM @join_limits(ARRAY(SELECT (SELECT limits FROM @tasks WHERE id = i) FROM unnest(_ids) i), false);
    PERFORM @follow_edges(_ids), @mark(_ids);
END $$;

-- Restarts the locked tasks `_ids`, which had failed because of a parent that has now been replayed.
CREATE FUNCTION @revive(_ids text[]) RETURNS void LANGUAGE plpgsql STRICT AS $$
DECLARE
    _revived text[];
    _id text;
BEGIN
    FOREACH _id IN ARRAY _ids LOOP
        CASE @reset(@lock_task(_id), 'revived', false)
            WHEN 'ok' THEN _revived := _revived || _id;
            WHEN 'unique_taken', 'successor_pending' THEN PERFORM @add_entry(_id, 'not_revived');
            ELSE NULL;
        END CASE;
    END LOOP;
    PERFORM @resume(_revived);
END $$;
