-- The one call with which a worker settles, renews, maintains and claims.

-- Does the Exchange in `_request`, in the order that contract.py gives. Returns the Reply. An earlier run of
-- the call may have added to the request: `urgent` leaves out the work that can wait, `held` lists debounced
-- tasks that must not start, and `more` says that the claim has given up.
CREATE FUNCTION @exchange(_request jsonb) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    _claim_request jsonb := nullif(_request->'claim_request', 'null');
    _maintenance bool := _request->'maintenance';
    _urgent bool := _request ? 'urgent';
    _may_be_missed bool := false;
    _settled text[] := '{}';
    _renewed json[] := '{}';
    _recovered text[] := '{}';
    _ids text[] := '{}';
    _jobs json[] := '{}';
    _more bool := _urgent OR _request ? 'more';
    _fence bigint;
    _debounced bool;
    _next_at bigint;
    _cancels bigint;
    _done text;
    got @claimed;
BEGIN
    IF _claim_request IS NOT NULL THEN
        -- A pooler may have switched to a copy of the database without ending the client's connection.
        IF pg_sequence_last_value('@fence') IS NULL THEN
            PERFORM @repair_sequences();
        END IF;
        -- A resend may overtake the first try, and must not claim beside it.
        _done := pg_advisory_xact_lock(@lock_key('requester ' || (_claim_request->>'requester')));
        -- Claims share this lock. An import or a repair takes it alone while it reads the sequence of fences
        -- and then sets it. A fence that was drawn in between could otherwise be given out again.
        IF NOT _urgent THEN
            _done := pg_advisory_xact_lock_shared(@lock_key('fence'));
        END IF;
        _fence := coalesce(pg_sequence_last_value('@fence'), 0);
    END IF;
    IF _maintenance THEN
        _may_be_missed := @ask_to_be_notified();
    END IF;
    IF NOT _urgent THEN
        _more := @admit_arrivals(false) OR _more;
    END IF;
    IF _request->'outcomes' <> 'null' THEN
        _settled := @settle(_request->'outcomes');
    END IF;
    IF _request->'renewals' <> '[]' THEN
        _renewed := @renew(_request->'renewals', (_request->'linger')::bool);
    END IF;
    IF _request->'undelivered' <> 'null' THEN
        PERFORM @renew_claimed(_request->'undelivered');
    END IF;
    IF _request->'rewind' <> 'null' THEN
        PERFORM @rewind_limits(@texts(_request->'rewind'));
    END IF;
    IF NOT _urgent THEN
        IF (_request->'recover')::bool
            AND @now() <= coalesce((_request->>'recover_until')::bigint, @now())
        THEN
            _recovered := @recover();
        END IF;
        IF _maintenance THEN
            _done := @maintenance();
        END IF;
        _done := @settle_edges({BATCH_SIZE} + cardinality(_settled));
    END IF;
    IF _request ? 'held' AND NOT _urgent THEN
        PERFORM @hold_back(@texts(_request->'held'));
    END IF;
    IF _claim_request IS NOT NULL THEN
        got := @claim(_claim_request, _urgent, _has_outcomes => _settled <> '{}');
        _ids := got.ids;
        _jobs := got.jobs;
        _more := _more OR got.more;
    END IF;
    IF _maintenance THEN
        SELECT least(
            min(w.at), (SELECT min(wake_at) FROM @cancelled_leases), (SELECT min(wake_at) FROM @limits),
            (SELECT min(review_at) FROM @limits WHERE _claim_request IS NOT NULL),
            (SELECT min(wake_at) FROM @logs), CASE WHEN _may_be_missed THEN @now() + 5000 END
        ) INTO _next_at FROM @next_wakes() w;
    END IF;
    SELECT cancels, _more OR EXISTS (SELECT FROM @marked WHERE n > 0),
        -- The names of debounce lines sort before those of order lines.
        _ids <> '{}' AND (SELECT min(line) FROM @lines WHERE line < 'order') IS NOT NULL
    INTO _cancels, _more, _debounced FROM @meta;
    -- A caller's open transaction may be replacing the payload of a debounced task that was just claimed.
    IF _debounced THEN
        PERFORM @retry_without(@being_replaced(_ids, _fence), _request);
    END IF;
    RETURN json_build_object(
        'now', @now(), 'settled', _settled, 'renewed', _renewed, 'jobs', _jobs,
        'records', CASE WHEN (_claim_request->'full')::bool THEN @records(_ids, true, true) ELSE '[]' END,
        'next_at', _next_at, 'more', _more, 'cancels', _cancels, 'recovered', _recovered,
        'peeked', CASE WHEN _request->'peek' <> 'null' THEN @peek(_request->'peek') ELSE '{}' END
    );
END $$;

-- Undoes the exchange of `_request` if it has claimed the debounced tasks `_ids`, which must not start. The
-- next run holds them back. There may be many more, so after two tries the exchange claims nothing.
CREATE FUNCTION @retry_without(_ids text[], _request jsonb) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF _ids = '{}' THEN
        RETURN;
    ELSIF NOT _request ? 'held' THEN
        PERFORM @retry(_changes => jsonb_build_object('held', _ids));
    END IF;
    PERFORM @retry(_changes => jsonb_build_object(
        'held', @texts(_request->'held') || _ids, 'more', true,
        'claim_request', jsonb_set(_request->'claim_request', '{tokens}', '[]')
    ));
END $$;
