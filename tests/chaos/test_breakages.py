"""Each rule catches a store that is broken on purpose, and passes the same work on a sound one."""

import contextlib

import pytest
from click.testing import CliRunner

from tests.chaos import breakages as broken
from tests.chaos import scenarios
from tests.chaos.__main__ import main
from tests.chaos.checker import RULES
from tests.chaos.scenarios import shape
from tests.chaos.trial import Trial
from tests.chaos.witness import Unguarded

CASES = [
    ("no_task_is_lost", broken.acknowledges_a_task_unstored, shape("plain", "quick")),
    ("no_task_is_doubled", broken.stores_a_resend_again, shape("plain", "quick")),
    ("one_outcome_from_the_newest_claim", Unguarded, scenarios.frozen_claimer),
    ("no_stale_write_is_accepted", Unguarded, scenarios.frozen_claimer),
    ("one_claim_at_a_time", broken.gives_one_fence_to_a_whole_claim, shape("plain", "quick")),
    ("no_lease_is_cut_short", broken.halves_each_lease, scenarios.renewing_claimer),
    ("every_repeat_has_a_cause", broken.renews_for_an_instant, scenarios.renewing_claimer),
    (
        "one_attempt_means_one_start",
        broken.ignores_option("max_attempts", 2),
        scenarios.frozen_on_its_only_attempt,
    ),
    ("a_finished_step_stands", broken.forgets_step("think"), shape("flow")),
    ("a_resumed_run_takes_the_same_branch", broken.forgets_step("card"), shape("pay")),
    ("large_values_arrive_intact", broken.damages_large_payloads, shape("large")),
    ("children_come_with_their_step", broken.stores_a_step_without_its_children, shape("flow")),
    ("the_balance_is_exact", broken.does_the_work_twice, scenarios.credit),
    ("dependents_wait_for_their_parents", broken.gives_an_old_result, shape("graph")),
    ("each_edge_settles_once", broken.applies_a_death_twice, shape("doomed")),
    ("no_tick_doubles", broken.enqueues_a_tick_apart_from_its_write, scenarios.ticks),
    ("no_limit_is_exceeded", broken.ignores_option("limits", ()), shape("narrow")),
    ("no_limit_is_exceeded", broken.ignores_option("limits", ()), shape("paced")),
    ("an_override_outranks_the_declared_limit", broken.ignores("set_limit"), scenarios.override),
    ("order_is_never_broken", broken.ignores_option("order"), scenarios.line),
    ("order_is_never_broken", broken.ignores_option("order_skips_dead", True), scenarios.line),
    ("one_lease_for_each_order_key", broken.ignores_option("order"), scenarios.line),
    ("no_successor_runs_beside_its_predecessor", broken.ignores_option("debounce"), scenarios.edits),
    ("the_last_debounced_payload_runs", broken.keeps_the_first_debounced_payload, scenarios.edits),
    ("shares_follow_the_weights", broken.ignores("set_share"), scenarios.flood),
    ("each_message_is_stored_once", broken.publishes_a_resend_again, scenarios.channel),
    ("no_message_is_lost_or_read_twice", broken.swaps_two_messages, scenarios.channel),
    ("a_finished_stream_has_each_chunk_once", broken.appends_each_chunk_twice, shape("narrator")),
    ("one_hook_for_each_death", broken.loses_the_hook, shape("doomed")),
    ("no_descendant_outlives_a_cancel", broken.finds_no_descendants, scenarios.tree),
    ("a_step_keeps_count_of_its_tries", broken.forgets_step("call", times=1), shape("stubborn")),
    ("no_limit_of_a_step_is_exceeded", broken.grants_every_permit, shape("callers")),
    ("no_task_starts_before_its_delay", broken.ignores_option("delay", 0), shape("delayed")),
    ("a_task_expires_only_unstarted_and_in_time", broken.ignores_option("expires"), scenarios.paused_queue),
    (
        "a_task_expires_only_unstarted_and_in_time",
        broken.ignores_option("expires", 1),
        scenarios.paused_queue,
    ),
    ("a_timeout_ends_the_attempt", broken.loses_the_timeout, scenarios.overdue),
    ("a_snooze_uses_no_attempt", broken.counts_a_snooze_as_an_attempt, shape("snoozer")),
    ("one_unfinished_task_for_each_unique_string", broken.ignores_option("unique"), scenarios.unique),
    ("an_edit_takes_effect_whole", broken.edits_only_the_due_time, scenarios.draft),
    ("nothing_starts_in_a_paused_queue", broken.ignores("pause"), scenarios.paused_queue),
    ("a_paused_schedule_does_not_tick", broken.loses_the_pause_of_a_schedule, scenarios.ticks),
    ("tags_and_headers_are_inherited", broken.does_not_index_children, shape("flow")),
    ("a_signal_arrives_as_it_was_sent", broken.cuts_a_signal_short, shape("signal")),
    ("a_fork_keeps_only_the_earlier_steps", broken.copies_no_steps_to_a_fork, shape("fork")),
    ("retention_deletes_only_what_is_done_with", broken.ignores_option("keep"), scenarios.retention),
    ("a_task_commits_with_its_transaction", broken.commits_the_callers_transaction, scenarios.orders),
]
SCENARIOS = {scenario.__name__: scenario for _, _, scenario in CASES}


@pytest.fixture
def violations(tmp_path, monkeypatch):
    def run(scenario, breakage=lambda store: store):
        with contextlib.closing(Trial(tmp_path, monkeypatch, breakage)) as trial:
            scenario(trial)
            return trial.verdict()

    return run


def test_every_rule_has_a_breakage():
    assert {rule for rule, _, _ in CASES} == {rule.__name__ for rule in RULES}


@pytest.mark.parametrize(("rule", "breakage", "scenario"), CASES, ids=lambda x: getattr(x, "__name__", x))
def test_the_rule_catches_the_breakage(violations, rule, breakage, scenario):
    assert rule in {violation.rule for violation in violations(scenario, breakage)}


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_same_work_passes_on_a_sound_store(violations, name):
    assert violations(SCENARIOS[name]) == []


def test_the_evidence_of_a_run_can_be_checked_again(violations, tmp_path):
    violations(scenarios.frozen_claimer, Unguarded)
    result = CliRunner().invoke(main, ["--check", str(tmp_path)])
    assert result.exit_code == 1
    assert "no_stale_write_is_accepted: 1" in result.output
