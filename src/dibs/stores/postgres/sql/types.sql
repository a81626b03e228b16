-- The values that functions pass to each other. No table holds them, so they belong to the function set.
-- A task's `rank` is minus its priority, so that every index is read upwards.

CREATE TYPE @group_key AS (queue text, name text, group_id bigint);

-- What `write_heads` is to do with a group. A null `closed` leaves it a waiter, or not, as it is.
CREATE TYPE @head_change AS (queue text, name text, group_id bigint, waits_at text, closed bool);

-- The same, with the head's rows that `write_heads` has locked, and what they say.
CREATE TYPE @locked_head AS (
    queue text, name text, group_id bigint, waits_at text, closed bool, addresses tid[], was_closed bool,
    was_seq bigint,
    from_rank bigint, from_run_at bigint, from_seq bigint -- where to look for the group's first task
);

-- What a claim asks for. Null `names` or `queues` mean any. The flags save most claims a statement each.
CREATE TYPE @subscription AS (
    id text, names jsonb, queues jsonb, any_paused bool, has_cursors bool, reviews_due bool
);

-- A place in a `head_index`. A positive `number` is that of a `claim_group`. A negative one marks a gap: the
-- heads from here on have not been read, and that many are to be read next.
CREATE TYPE @head_entry AS (
    rank bigint, fair_hash bigint, run_at bigint, seq bigint, number int, weight float8
);

-- A claim's sorted copy of the part of an index of heads that it has read, and whose turn it is there.
CREATE TYPE @head_index AS (entries @head_entry[], cursors bigint[]);

-- A ready task that a claim has locked. `costs` has one item for each limit of its group.
CREATE TYPE @candidate AS (
    rank bigint, run_at bigint, seq bigint, address tid, size int, expired bool, costs float8[]
);

-- A group, as a claim sees it.
CREATE TYPE @claim_group AS (
    queue text, name text, group_id bigint, limit_keys text[], waits_at text, closed bool,
    wanted bool, -- by this claim
    entry @head_entry,
    -- The rest is set when the claim first comes to the group.
    limits int[], -- the claim's numbers for `limit_keys`
    in_open bool, -- whether `entry` is in the index of open groups
    in_waiters int, -- the number of the limit among whose waiters it is
    tasks @candidate[], -- those that have been read, and not yet dealt with
    read_size int -- how many to read next, or 0 if there are no more
);

-- What a claim has done so far.
CREATE TYPE @claimed AS (
    ids text[], jobs text[],
    debounced text[], -- those of the `ids` that have a debounce key and have just been started
    room int, bytes_left bigint, -- how much more it may take
    more bool, -- Another claim should follow at once.
    busy_task text, busy_limit text -- something that it passed over, because another call holds it
);

-- The ready tasks that the fast claim has locked, best first, and the size of their payloads.
CREATE TYPE @locked_tasks AS (
    addresses tid[], size bigint,
    unsuited bool, -- The general claim is needed after all.
    may_have_passed bool -- over a task that another call holds
);

-- What a running task holds in its lines and as permits.
CREATE TYPE @holdings AS (id text, order_position bigint, debounce_position bigint, permits jsonb);

-- A row of the table `lines`.
CREATE TYPE @line_member AS (line_position bigint, seq bigint, line text, task text);

-- Changes to the figures of a lane, or their sums. The table `lane_counts` has the same columns.
CREATE TYPE @lane_figures AS (
    queue text, name text, waiting bigint, queued bigint, running bigint, retry_scheduled bigint,
    completed bigint, dead_letter bigint, cancelled bigint, upstream_failed bigint, timer bigint,
    total_started bigint, total_wait_time bigint, total_completed bigint, total_run_time bigint,
    total_retried bigint, total_dead_letter bigint, total_recovered bigint, total_stale bigint,
    total_run_le_0 bigint, total_run_le_1 bigint, total_run_le_2 bigint, total_run_le_3 bigint,
    total_run_le_4 bigint, total_run_le_5 bigint, total_run_le_6 bigint
);

-- The fields of a Record, which are more than `json_build_object` can take.
CREATE TYPE @task_record AS (
    id text, seq bigint, name text, queue text, status text, place text, priority bigint, run_at bigint,
    created_at bigint, wake_at bigint, started_at bigint, finished_at bigint, attempts int,
    max_attempts bigint, claims int, worker text, token text, fence bigint, lease bigint, keep bigint,
    digest text, origin bigint, after text[], runs_after_failure bool, open_edges int, failed_edges int,
    awaits text, stopped_by text, "unique" text, expires bigint, limits jsonb, cost float8, gate text,
    suspect bool, replayed bool, progress text, error text, spec text, result text, payload text, fair text,
    fair_hash bigint, "order" text, order_skips_dead bool, debounce text, order_position bigint,
    debounce_position bigint, spawned_by text, labels jsonb, on_failure jsonb, cancels_spawned bool,
    wait jsonb, wanted jsonb, permits jsonb
);
