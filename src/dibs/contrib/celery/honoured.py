"""The Celery settings, task attributes and signals that dibs honours, and what to say of the others.

These are allow-lists. Whatever is not on them is reported, so a setting of a later Celery is too.
"""

from __future__ import annotations

from fnmatch import fnmatchcase

SETTINGS = {
    *("accept_content", "beat_schedule", "broker_url", "enable_utc", "imports", "include"),
    *("result_accept_content", "result_backend_thread_safe", "result_cache_max", "result_chord_expires"),
    *("result_chord_join_timeout", "result_expires", "result_extended", "result_serializer"),
    *("task_acks_late", "task_acks_on_timeout", "task_allow_error_cb_on_chord_header", "task_always_eager"),
    *("task_annotations", "task_create_missing_queues", "task_default_exchange"),
    *("task_default_exchange_type", "task_default_priority", "task_default_queue", "task_default_rate_limit"),
    *("task_default_routing_key", "task_eager_propagates", "task_ignore_result"),
    *("task_inherit_parent_priority", "task_queues", "task_reject_on_worker_lost", "task_remote_tracebacks"),
    *("task_repr_maxlevels", "task_retry_on_worker_lost", "task_routes", "task_serializer"),
    *("task_soft_time_limit", "task_store_eager_result", "task_store_errors_even_if_ignored"),
    *("task_time_limit", "task_track_started", "timezone", "worker_concurrency"),
    *("worker_max_memory_per_child", "worker_max_tasks_per_child"),
}

TASK_ATTRIBUTES = {
    *("abstract", "acks_late", "acks_on_timeout", "default_retry_delay", "expires", "from_config"),
    *("ignore_result", "max_retries", "name", "priority", "rate_limit", "reject_on_worker_lost"),
    *("request_stack", "resultrepr_maxsize", "retry_on_worker_lost", "serializer", "soft_time_limit"),
    *("store_errors_even_if_ignored", "throws", "time_limit", "track_started", "trail", "typing"),
}

SIGNALS = {
    *("after_setup_logger", "after_setup_task_logger", "after_task_publish", "before_task_publish"),
    *("celeryd_after_setup", "celeryd_init", "import_modules", "setup_logging", "task_failure"),
    *("task_internal_error", "task_postrun", "task_prerun", "task_received", "task_retry", "task_revoked"),
    *("task_sent", "task_success", "worker_init", "worker_process_init", "worker_process_shutdown"),
    *("worker_ready", "worker_shutdown", "worker_shutting_down"),
}

_NO_EVENTS = "dibs sends no events; in place of Flower, run `dibs serve`"
_NO_BROKER = "there is no broker; the store's URL holds its connection settings"
_NO_BACKEND = "results are kept in the dibs store"
_POOL = "tasks run in child processes; see --processes and --concurrency of `dibs worker`"

# What happens instead, by the first pattern that matches the name.
_INSTEAD = {
    "beat_scheduler": "workers fire beat_schedule; `dibs import-beat` takes django-celery-beat's rows",
    "beat_cron_starting_deadline": "the latest missed tick always runs; give the entry the option expires",
    "beat_*": "no beat process runs, since workers fire the schedules",
    "redbeat_*": "workers fire beat_schedule, and the store remembers the ticks",
    "broker_*_url": "the one store is $DIBS_URL, or else broker_url",
    "broker_transport_options": "a lease takes the place of a visibility timeout, and the URL has the rest",
    "broker_*": _NO_BROKER,
    "task_publish_retry*": "an enqueue is resent for 15 s",
    "*compression": "values are stored as they are",
    "result_*": _NO_BACKEND,
    "redis_*": _NO_BACKEND,
    "database_*": _NO_BACKEND,
    "cache_*": _NO_BACKEND,
    "backend": _NO_BACKEND,
    "*event_*": _NO_EVENTS,
    "*send_*event*": _NO_EVENTS,
    "heartbeat_sent": _NO_EVENTS,
    "*acks_on_failure*": "a task that raises becomes a dead letter, which `dibs replay` runs again",
    "*prefetch*": "a worker claims a task only when it can start it",
    "*max_priority": "every queue has priorities",
    "worker_disable_rate_limits": "rate limits always apply, across all workers",
    "worker_*log*": "logs go to the app's own handlers, or else to standard error",
    "worker_redirect_*": "what a task prints goes to the worker's standard output",
    "worker_pool*": _POOL,
    "worker_autoscaler": _POOL,
    "eventlet_*": _POOL,
    "worker_soft_shutdown_*": "see --grace of `dibs worker`",
    "task_unknown": "a task stays queued until a worker knows its name",
    "Strategy": "each message is one call; for batches, see dibs's bulk_task",
    "Request": "its on_failure and on_timeout are not called; use the task's own on_failure",
}


def instead(name: str) -> str:
    """Return what happens in place of the setting, attribute or signal, as the end of a sentence."""
    return next((f": {text}" for pattern, text in _INSTEAD.items() if fnmatchcase(name, pattern)), "")
