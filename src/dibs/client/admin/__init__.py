"""What tools and integrations need beyond `Client`. The command line and the dashboard are built on it.

A function that calls the store resends the call as `Client` does, and raises `StoreUnavailable` once the
client's timeout has passed.
"""

from dibs.client.admin.clients import (
    MAX_BATCH,
    MAX_DEPTH,
    MAX_KEY,
    MAX_NAME,
    MAX_WEIGHT,
    MIN_WEIGHT,
    SizeLimits,
    async_client,
    call_in_thread,
    is_in_memory,
    is_temporary,
    redact_url,
    set_framework,
    size_limits,
    sqlite_path,
    sync_client,
)
from dibs.client.admin.namespaces import (
    ImportResult,
    check_export,
    drop_namespace,
    export_tasks,
    import_tasks,
    migrate,
    temporary_store,
)
from dibs.client.admin.reads import (
    METRICS_CONTENT_TYPE,
    awaited_signals,
    get_summaries,
    limit_info,
    prometheus_metrics,
    relatives,
    spawned_ids,
    stats_history,
    stream_pages,
)
from dibs.client.admin.selections import (
    as_of_now,
    cancel_selected,
    count_selected,
    find_short_id,
    purge_selected,
    replay_selected,
    scan,
    signal_selected,
)
from dibs.client.admin.writes import (
    add_enqueue_hook,
    check_result,
    deduplicate,
    describe_error,
    get_value,
    put_value,
    replay_dead_letters,
)
from dibs.client.bulk_changes import BulkProgress, SelectionCount
from dibs.client.framework import BorrowedConnection, Framework, Location, OpenTransaction
from dibs.client.manual_clock import ManualClock
from dibs.client.preparing import PreparedTask, TaskTemplate
from dibs.client.search import Scan, Selection
from dibs.client.stats_history import Activity, ActivitySeries, Period, StatsHistory
from dibs.client.streams import StreamPage
from dibs.stores.migrations import MigrationProgress

__all__ = [
    "MAX_BATCH",
    "MAX_DEPTH",
    "MAX_KEY",
    "MAX_NAME",
    "MAX_WEIGHT",
    "METRICS_CONTENT_TYPE",
    "MIN_WEIGHT",
    "Activity",
    "ActivitySeries",
    "BorrowedConnection",
    "BulkProgress",
    "Framework",
    "ImportResult",
    "Location",
    "ManualClock",
    "MigrationProgress",
    "OpenTransaction",
    "Period",
    "PreparedTask",
    "Scan",
    "Selection",
    "SelectionCount",
    "SizeLimits",
    "StatsHistory",
    "StreamPage",
    "TaskTemplate",
    "add_enqueue_hook",
    "as_of_now",
    "async_client",
    "awaited_signals",
    "call_in_thread",
    "cancel_selected",
    "check_export",
    "check_result",
    "count_selected",
    "deduplicate",
    "describe_error",
    "drop_namespace",
    "export_tasks",
    "find_short_id",
    "get_summaries",
    "get_value",
    "import_tasks",
    "is_in_memory",
    "is_temporary",
    "limit_info",
    "migrate",
    "prometheus_metrics",
    "purge_selected",
    "put_value",
    "redact_url",
    "relatives",
    "replay_dead_letters",
    "replay_selected",
    "scan",
    "set_framework",
    "signal_selected",
    "size_limits",
    "spawned_ids",
    "sqlite_path",
    "stats_history",
    "stream_pages",
    "sync_client",
    "temporary_store",
]
