-- Notifications for readers. NOTIFY takes a server-wide lock at commit, so they are sent only while someone
-- listens. Each such listener's session shares the advisory lock 'readers', which also ends if it crashes.

-- Has readers notified at the end of the call. Returns nothing of use.
CREATE FUNCTION @notify_readers() RETURNS text LANGUAGE sql AS $$
    SELECT set_config('dibs.notify_readers', 'yes', true)
$$;

-- Counts this session as a listener, and waits for the calls that have already found none.
CREATE FUNCTION @join_readers() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_lock_shared(@lock_key('readers'));
    PERFORM pg_advisory_xact_lock(@lock_key('found no readers'));
END $$;

-- Notifies readers if there are any. A caller's transaction cannot know who will listen by its commit, so it
-- passes `_always`.
CREATE FUNCTION @send_to_readers(_always bool) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _done text;
BEGIN
    IF NOT _always AND pg_try_advisory_xact_lock_shared(@lock_key('found no readers')) THEN
        IF @is_free(@lock_key('readers')) THEN
            RETURN;
        END IF;
    END IF;
    -- A full queue would fail the commit, and readers poll anyway.
    IF pg_notification_queue_usage() < 0.9 THEN
        _done := pg_notify('@@readers', '');
    END IF;
END $$;
