-- The one call with which a worker settles, renews, maintains and claims.

-- Does the Exchange in `_request`, in the order that contract.py gives. Returns the Reply.
CREATE FUNCTION @exchange(_request jsonb) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    _claim_request jsonb := nullif(_request->'claim_request', 'null');
    _maintenance bool := _request->'maintenance';
    _may_be_missed bool := false;
    _settled text[] := '{}';
    _renewed json[] := '{}';
    _ids text[] := '{}';
    _jobs json[] := '{}';
    _more bool;
    _next_at bigint;
    _cancels bigint;
    _done text;
    got record;
BEGIN
    IF _claim_request IS NOT NULL THEN
        -- A pooler may have switched to a copy of the database without ending the client's connection.
        IF pg_sequence_last_value('@fence') IS NULL THEN
            PERFORM @repair_sequences();
        END IF;
        -- A resend may overtake the first try, and must not claim beside it.
        _done := pg_advisory_xact_lock(@lock_key('requester ' || (_claim_request->>'requester')));
        _done := pg_advisory_xact_lock_shared(@lock_key('fence'));
    END IF;
    IF _maintenance THEN
        _may_be_missed := @ask_to_be_notified();
    END IF;
    _more := @admit_arrivals();
    IF _request->'outcomes' <> 'null' THEN
        _settled := @settle(_request->'outcomes');
    END IF;
    IF _request->'renewals' <> '[]' THEN
        _renewed := ARRAY(
            SELECT @renew(r->>0, r->>1, (r->>2)::bigint, (_request->'linger')::bool)
            FROM jsonb_array_elements(_request->'renewals') r
        );
    END IF;
    IF _request->'undelivered' <> 'null' THEN
        PERFORM @renew_claimed(_request->'undelivered');
    END IF;
    IF _request->'rewind' <> 'null' THEN
        PERFORM @rewind(@texts(_request->'rewind'));
    END IF;
    IF (_request->'recover')::bool AND @now() <= coalesce((_request->>'recover_until')::bigint, @now()) THEN
        PERFORM @recover();
    END IF;
    IF _maintenance THEN
        _done := @maintenance();
    END IF;
    _more := @settle_edges({BATCH_SIZE} + cardinality(_settled)) OR _more;
    IF _claim_request IS NOT NULL THEN
        got := @claim(_claim_request, _settled = '{}');
        _ids := got._ids;
        _jobs := got._jobs;
        _more := _more OR got._stopped;
    END IF;
    IF current_setting('dibs.limit_states') <> '' THEN
        PERFORM @flush_limit_states();
    END IF;
    IF _maintenance THEN
        SELECT least(
            min(w.at), (SELECT min(wake_at) FROM @cancelled_leases), (SELECT min(wake_at) FROM @limits),
            CASE WHEN _may_be_missed THEN @now() + 5000 END
        ) INTO _next_at FROM @next_wakes() w;
    END IF;
    SELECT cancels, _more OR EXISTS (SELECT FROM @marked WHERE n > 0) INTO _cancels, _more FROM @meta;
    RETURN json_build_object(
        'now', @now(), 'settled', _settled, 'renewed', _renewed, 'jobs', _jobs,
        'records', CASE WHEN (_claim_request->'full')::bool THEN @records(_ids, true, true) ELSE '[]' END,
        'next_at', _next_at, 'more', _more, 'cancels', _cancels
    );
END $$;
