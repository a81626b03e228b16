"""Copies a waiting or limited task in PostgreSQL's own tables.

That store admits such tasks one by one, so a million would take far longer to store than to measure.
"""

import psycopg


def clone(url: str, model: str, ids: list[str]) -> None:
    with psycopg.connect(url) as db:
        (tasks,) = db.execute("SELECT tablename FROM pg_tables WHERE tablename ~ '__tasks$'").fetchone()
        prefix = tasks.removesuffix("tasks")
        fresh = {"id": "new.id", "seq": f"nextval('{prefix}seq')"}
        columns = [column.name for column in db.execute(f"SELECT * FROM {tasks} LIMIT 0").description]
        values = ", ".join(fresh.get(column, f"t.{column}") for column in columns)
        source = "unnest(%(ids)s::text[]) new(id)"
        for statement in (
            f"INSERT INTO {tasks} SELECT {values} FROM {tasks} t, {source} WHERE t.id = %(model)s",
            f"""INSERT INTO {prefix}edges SELECT new.id, parent, gathered, state
                FROM {prefix}edges, {source} WHERE child = %(model)s""",
            f"""UPDATE {prefix}limits SET users = users + %(count)s
                WHERE key = (SELECT gate FROM {tasks} WHERE id = %(model)s)""",
            f"""UPDATE {prefix}counts SET n = n + %(count)s WHERE ctid = (
                SELECT c.ctid FROM {prefix}counts c JOIN {tasks} t USING (queue, name)
                WHERE t.id = %(model)s AND c.what = t.status LIMIT 1)""",
        ):
            db.execute(statement, {"model": model, "ids": ids, "count": len(ids)})
