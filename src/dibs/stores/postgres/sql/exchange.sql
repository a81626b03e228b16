-- The one call with which a worker settles, renews, maintains and claims.

-- Does the Exchange in `_request`, in the order that contract.py gives. Returns the Reply. The request has
-- only the parts that are asked for. An earlier run of the call may have added to it: `urgent` leaves out the
-- work that can wait, `held` lists debounced tasks that must not start, and `more` says that the claim has
-- given up.
CREATE FUNCTION @exchange(_request jsonb) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    _claim_request jsonb := _request->'claim_request';
    _maintenance bool := _request ? 'maintenance';
    _urgent bool := _request ? 'urgent';
    _slack bigint := coalesce(_request->'deletion_slack', '0');
    _least_seq bigint := @lower_bound('seq');
    _may_be_missed bool;
    _arrivals bool;
    _marked bool;
    _settled text[];
    _renewed json[];
    _recovered text[];
    _more bool;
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
        _done := CASE WHEN NOT _urgent THEN pg_advisory_xact_lock_shared(@lock_key('fence')) END;
    END IF;
    IF _maintenance THEN
        _may_be_missed := @ask_to_be_notified();
    END IF;
    -- Other calls seldom leave work for this one, and one statement finds that out.
    SELECT cancels, EXISTS (SELECT FROM @marked WHERE n >= _least_seq),
        EXISTS (SELECT FROM @tasks WHERE place = 'arriving' AND wake_at >= _least_seq)
            OR EXISTS (SELECT FROM @replacements WHERE n >= _least_seq)
            OR EXISTS (SELECT FROM @new_messages WHERE n >= _least_seq)
    INTO _cancels, _marked, _arrivals FROM @meta;
    IF _arrivals AND NOT _urgent THEN
        _more := @admit_arrivals(false);
    END IF;
    IF _request ? 'outcomes' THEN
        _settled := @settle(_request->'outcomes');
    END IF;
    IF _request ?| '{renewals,undelivered,rewind,recover}' THEN
        SELECT * INTO _renewed, _recovered FROM @keep_leases(_request);
    END IF;
    IF _maintenance AND NOT _urgent THEN
        _done := @maintenance(_slack);
    END IF;
    IF (_marked OR current_setting('dibs.marked', true) <> '') AND NOT _urgent THEN
        _done := @settle_edges({BATCH_SIZE} + coalesce(cardinality(_settled), 0));
    END IF;
    IF _request ? 'held' AND NOT _urgent THEN
        PERFORM @hold_back(@texts(_request->'held'));
    END IF;
    IF _claim_request IS NOT NULL THEN
        got := @claim(_claim_request, _urgent, _has_outcomes => _settled IS NOT NULL);
    END IF;
    IF _maintenance THEN
        _next_at := least(
            @next_at(_with_reviews => _claim_request IS NOT NULL, _slack => _slack),
            CASE WHEN _may_be_missed THEN @now() + 5000 END
        );
    END IF;
    IF _marked OR current_setting('dibs.marked', true) <> '' THEN
        _more := _more OR EXISTS (SELECT FROM @marked WHERE n >= _least_seq);
    END IF;
    -- A caller's open transaction may be replacing the payload of a debounced task that was just claimed.
    IF got.debounced IS NOT NULL THEN
        PERFORM @retry_without(@being_replaced(got.debounced, 1), _request);
    END IF;
    RETURN format(
        '{"now":%s,"settled":%s,"renewed":%s,"jobs":[%s],"records":%s,"next_at":%s,"more":%s,"cancels":%s,'
        '"recovered":%s,"peeked":%s}',
        @now(), to_json(coalesce(_settled, '{}')), to_json(coalesce(_renewed, '{}')),
        array_to_string(got.jobs, ','),
        CASE WHEN (_claim_request->'full')::bool THEN @records(got.ids, true, true) ELSE '[]' END,
        coalesce(_next_at::text, 'null'), ((_more OR got.more OR _request ?| '{urgent,more}') IS TRUE)::text,
        _cancels, to_json(coalesce(_recovered, '{}')),
        CASE WHEN _request ? 'peek' THEN @peek(_request->'peek') ELSE '{}' END
    );
END $$;

-- Does the parts of the exchange `_request` that renew and recover leases. Returns those parts of the Reply.
CREATE FUNCTION @keep_leases(_request jsonb, OUT renewed json[], OUT recovered text[]) LANGUAGE plpgsql AS $$
BEGIN
    IF _request ? 'renewals' THEN
        renewed := @renew(_request->'renewals', _request ? 'linger');
    END IF;
    IF _request ? 'undelivered' THEN
        PERFORM @renew_claimed(_request->'undelivered');
    END IF;
    IF _request ? 'rewind' THEN
        PERFORM @rewind_limits(@texts(_request->'rewind'));
    END IF;
    IF _request ? 'recover' AND NOT _request ? 'urgent'
        AND @now() <= coalesce((_request->>'recover_until')::bigint, @now())
    THEN
        recovered := @recover();
    END IF;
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
