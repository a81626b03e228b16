-- Labels: an index from a string to the tasks that have it. `erase` deletes a task's labels with it.
-- A dead letter that blocks its line gets the label BLOCKING in `finish` or `load_one`, and loses it in
-- `reset` or `delete`.

-- Indexes the labels of the new tasks `_ids`.
CREATE FUNCTION @add_labels(_ids text[]) RETURNS void LANGUAGE plpgsql STRICT AS $$
BEGIN
    INSERT INTO @labels (seq, label, task)
    SELECT seq, @index_key(l), id
    FROM @tasks, LATERAL (SELECT DISTINCT jsonb_array_elements_text(labels)) u(l)
    WHERE id = ANY (_ids);
END $$;

-- Returns the ids of the newest `_limit` tasks that have `_label` and a seq below `_before`.
CREATE FUNCTION @labelled(_label text, _before bigint, _limit bigint) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT task FROM @labels WHERE label = @index_key(_label) AND seq < _before
        ORDER BY seq DESC LIMIT _limit
    );
END $$;
