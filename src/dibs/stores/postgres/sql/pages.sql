-- Keeping a call within its bound in bytes. `octet_length` gives the size of a value without fetching it.

-- Returns about how many bytes `record` reads of the task `t`, given the same `_payloads` and `_results`.
CREATE FUNCTION @record_size(t @tasks, _payloads bool, _results bool) RETURNS bigint
LANGUAGE sql STABLE AS $$
    SELECT octet_length(t.spec)::bigint + coalesce(octet_length(t.error), 0)
        + coalesce(octet_length(t.progress), 0) + coalesce(octet_length(t.limits::text), 0)
        + 40 * coalesce(cardinality(t.parents), 0) + coalesce(octet_length(t.labels::text), 0)
        + CASE WHEN _payloads THEN octet_length(t.payload) ELSE 0 END
        + CASE WHEN _results THEN coalesce(octet_length(t.result), 0) ELSE 0 END
$$;

-- Returns about how many bytes the step `s` has. Its aliases have no cheap length, and are stored compressed.
CREATE FUNCTION @step_size(s @steps) RETURNS int LANGUAGE sql STABLE AS $$
    SELECT octet_length(s.value) + octet_length(s.info) + 4 * pg_column_size(s.aliases)
$$;

-- Returns the first of the `_ids`, up to the task that brings their size to `_budget`, and reads no further.
-- `_payloads` and `_results` say whether those count, and `_related` whether steps, history and edges do.
-- Each task and each edge counts as `_row_bytes` more.
CREATE FUNCTION @within(
    _ids text[], _budget bigint, _payloads bool, _results bool, _related bool = false, _row_bytes bigint = 40
) RETURNS text[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF cardinality(_ids) <= 1 THEN
        RETURN _ids;
    END IF;
    RETURN coalesce((
        SELECT _ids[:n] FROM (
            SELECT n, sum((
                SELECT _row_bytes + @record_size(t, _payloads, _results) + CASE WHEN _related THEN
                    (SELECT coalesce(sum({ROW_OVERHEAD} + @step_size(s)), 0) FROM @steps s WHERE task = t.id)
                    + (
                        SELECT coalesce(sum({ROW_OVERHEAD} + coalesce(octet_length(data), 0)), 0)
                        FROM @entries WHERE task = t.id
                    )
                    + _row_bytes
                        * greatest(cardinality(t.parents), (SELECT count(*) FROM @edges WHERE child = t.id))
                ELSE 0 END FROM @tasks t WHERE t.id = u.id
            )) OVER (ROWS UNBOUNDED PRECEDING)
            FROM unnest(_ids) WITH ORDINALITY u(id, n)
        ) sums WHERE sum >= _budget LIMIT 1
    ), _ids);
END $$;

-- Returns as many of the `_ids` as one call may change or delete. `_related` is as for `within`.
CREATE FUNCTION @within_change(_ids text[], _related bool) RETURNS text[] LANGUAGE sql STABLE AS $$
    SELECT @within(_ids, {CHANGE_ROWS} * {ROW_BYTES}, true, true, _related, _row_bytes => {ROW_BYTES})
$$;

-- Returns a page of at most `_limit` steps of the task `_id`, after the `Step.cursor` `_start` if that is not
-- empty, and the cursor of the last if more follow.
CREATE FUNCTION @steps_page(_id text, _start text, _limit bigint) RETURNS TABLE (items json, next_start text)
LANGUAGE sql STABLE AS $$
    SELECT coalesce(
        json_agg(json_build_array(name, @base64(value), at, aliases, @base64(info), position) ORDER BY n)
            FILTER (WHERE fits),
        '[]'
    ), (array_agg(previous ORDER BY n) FILTER (WHERE NOT fits))[1]
    FROM (
        SELECT *, row_number() OVER w AS n, lag(position || ':' || name) OVER w AS previous,
            row_number() OVER w <= least(_limit, {PAGE_ROWS})
                AND sum(size) OVER w - size < {PAGE_BYTES} AS fits
        FROM (
            SELECT name, value, at, aliases, info, coalesce(position, at) AS position, @step_size(s) AS size
            FROM @steps s WHERE task = _id AND (coalesce(position, at), name) > (
                coalesce(nullif(split_part(_start, ':', 1), '')::bigint, -9223372036854775807),
                substr(_start, strpos(_start, ':') + 1)
            ) ORDER BY coalesce(position, at), name LIMIT least(_limit, {PAGE_ROWS}) + 1
        ) candidates WINDOW w AS (ORDER BY position, name)
    ) sized
$$;

-- Returns a page of the history of the task `_id`, from the entry `_start`, and where the next page starts.
CREATE FUNCTION @history_page(_id text, _start bigint) RETURNS TABLE (items json, next_start text)
LANGUAGE sql STABLE AS $$
    SELECT coalesce(
        json_agg(json_build_array(at, kind, @base64(data), attempt, worker, started_at, token) ORDER BY n)
            FILTER (WHERE fits),
        '[]'
    ), (min(n) FILTER (WHERE NOT fits))::text
    FROM (
        SELECT *, row_number() OVER w <= {PAGE_ROWS} AND sum(size) OVER w - size < {PAGE_BYTES} AS fits FROM (
            SELECT n, at, kind, data, attempt, worker, started_at, token,
                coalesce(octet_length(data), 0) AS size
            FROM @entries WHERE task = _id AND n >= _start ORDER BY n LIMIT {PAGE_ROWS} + 1
        ) candidates WINDOW w AS (ORDER BY n)
    ) sized
$$;
