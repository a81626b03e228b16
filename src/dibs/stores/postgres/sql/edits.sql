-- An operator's edit of one task. docs/internals/operating.md has the rules.

-- Applies the Edit `_edit`. Returns its Verdict, and the same to a resend.
CREATE FUNCTION @edit(_edit jsonb) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    _id text := _edit->>'task_id';
    _key text := 'edit:' || (_edit->>'request');
    _run_at bigint := coalesce((_edit->>'run_at')::bigint, @now() + (_edit->>'delay')::bigint);
    _verdict text;
    t @tasks;
BEGIN
    PERFORM @admit_arrivals(true);
    -- That admits only one batch, and a payload that was committed before the edit must not replace it later.
    PERFORM @apply_replacements(ARRAY[@debounce_line(name, debounce)])
    FROM @tasks WHERE id = _id AND debounce IS NOT NULL;
    t := @lock_task(_id);
    -- A resend may overtake the first try, so the receipt is read only now.
    _verdict := @receipt(_key);
    IF _verdict IS NOT NULL THEN
        RETURN _verdict;
    END IF;
    _verdict := CASE
        WHEN t.id IS NULL THEN 'missing'
        WHEN t.status IN ('running', 'completed') THEN 'wrong_state'
        WHEN t.place = 'final' AND _run_at IS NOT NULL THEN 'conflict'
        ELSE 'ok'
    END;
    IF _verdict = 'ok' THEN
        PERFORM @apply_edit(t, _edit, coalesce(_run_at, t.run_at));
    END IF;
    PERFORM @put_receipt(_key, _verdict);
    RETURN _verdict;
END $$;

-- Gives the locked task `t` the values of `_edit` and the due time `_run_at`, and places it again.
CREATE FUNCTION @apply_edit(t @tasks, _edit jsonb, _run_at bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _queue text := coalesce(_edit->>'queue', t.queue);
    _priority bigint := coalesce((_edit->>'priority')::bigint, t.priority);
BEGIN
    UPDATE @tasks SET
        queue = _queue, priority = _priority, run_at = _run_at,
        payload = coalesce(@bytes(_edit->>'payload'), payload)
    WHERE id = t.id;
    PERFORM @append_entry(t.id, @now(), 'edited', @bytes(_edit->>'note')), @notify();
    IF _queue <> t.queue THEN
        PERFORM @add_counts(json_build_array(
            @counted(t.queue, t.name, t.status, t.place, -1), @counted(_queue, t.name, t.status, t.place, 1)
        ));
        PERFORM @refresh_heads(ARRAY[(t.queue, t.name, t.group_id)::@group_key]) WHERE t.place = 'ready';
    END IF;
    -- A task that is still arriving, or a timer whose time is unchanged, waits for its turn. If it were
    -- placed now, it could join its order line ahead of older ones.
    IF t.place IN ('final', 'blocked', 'arriving') OR t.place = 'timer' AND _run_at = t.run_at THEN
        RETURN;
    END IF;
    PERFORM @schedule(ARRAY[t.id]);
    -- `refresh_heads` wakes a limit only if a waiter has another head, and not if the same one has moved.
    PERFORM @wake_limits(array_agg(waits_at)) FROM @heads
    WHERE queue = _queue AND name = t.name AND group_id = t.group_id AND seq + 0 = t.seq
        AND waits_at || '' IS NOT NULL AND (_priority, _run_at) <> (t.priority, t.run_at);
END $$;
