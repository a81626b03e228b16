"""The `dibs` command."""

from __future__ import annotations

import click

from dibs.cli.group import LazyGroup

# This says where each command is defined, so that only the module of the one that runs is imported.
COMMANDS = {
    "demo": "demo.command:demo",
    "worker": "worker:worker",
    "serve": "serve:serve",
    "enqueue": "enqueue:enqueue",
    "wait": "enqueue:wait",
    "list": "listing:list_tasks",
    "count": "listing:count",
    "show": "show:show",
    "steps": "runs:steps",
    "stats": "overview:stats",
    "history": "history:history",
    "workers": "overview:workers",
    "schedules": "schedules:schedules",
    "limits": "overrides:limits",
    "tenants": "overrides:tenants",
    "shares": "overrides:shares",
    "doctor": "doctor:doctor",
    "migrate": "migrate:migrate",
    "cancel": "changes:cancel",
    "replay": "changes:replay",
    "edit": "edit:edit",
    "fork": "runs:fork",
    "delete": "changes:delete",
    "purge": "changes:purge",
    "pause": "pause_signal:pause",
    "resume": "pause_signal:resume",
    "signal": "pause_signal:signal",
    "publish": "channels:publish",
    "read": "channels:read",
    "stream": "channels:stream",
    "set-limit": "overrides:set_limit",
    "clear-limit": "overrides:clear_limit",
    "set-share": "overrides:set_share",
    "clear-share": "overrides:clear_share",
    "put-schedule": "schedules:put_schedule",
    "delete-schedule": "schedules:delete_schedule",
    "pause-schedule": "schedules:pause_schedule",
    "resume-schedule": "schedules:resume_schedule",
    "trigger-schedule": "schedules:trigger_schedule",
    "export": "export_import:export",
    "import": "export_import:import_",
    "import-beat": "import_beat:import_beat",
    "mcp": "mcp:mcp",
    "claim": "claims:claim",
    "renew": "claims:renew",
    "complete": "claims:complete",
    "fail": "claims:fail",
    "release": "claims:release",
}


@click.group("dibs", cls=LazyGroup, table=COMMANDS, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="dibs", message="dibs %(version)s")
def main() -> None:
    """A task queue with atomic, fenced claims.

    Every command takes --url, --namespace and --json, after its name. The exit status is 0 on success,
    1 on a refusal and 2 on bad usage.
    """
