import pytest
from prometheus_client.parser import text_string_to_metric_families

import dibs
from dibs.client.metrics import exposition

HOSTILE = 'a"} 1\ndibs_forged{x="\\'


def samples(text):
    found = {}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            labels = (sample.labels[key] for key in ("name", "status", "le") if key in sample.labels)
            found[sample.name, *labels] = sample.value
    return found


def test_metrics_count_what_the_store_has_seen_and_keep_names_as_text(frozen, clock):
    task = frozen.enqueue(HOSTILE)
    clock.advance(3)
    stale = frozen.claim(lease=1)
    clock.advance(2)
    fresh = frozen.claim()
    clock.advance(0.5)
    frozen.complete(task, fresh.token)
    with pytest.raises(dibs.LeaseLost):
        frozen.complete(task, stale.token)
    frozen.enqueue("mail"), frozen.enqueue("mail", delay=60), frozen.pause(name="mail")
    clock.advance(7)

    found = samples(exposition(frozen))
    expected = {
        ("dibs_tasks", HOSTILE, "completed"): 1,
        ("dibs_started_total", HOSTILE): 2,
        ("dibs_recoveries_total", HOSTILE): 1,
        ("dibs_stale_writes_total", HOSTILE): 1,
        ("dibs_run_seconds_bucket", HOSTILE, "0.1"): 0,
        ("dibs_run_seconds_bucket", HOSTILE, "1.0"): 1,
        ("dibs_run_seconds_sum", HOSTILE): 0.5,
        ("dibs_ready_tasks", "mail"): 1,
        ("dibs_delayed_tasks", "mail"): 1,
        ("dibs_oldest_ready_age_seconds", "mail"): 7,
        ("dibs_paused", "mail"): 1,
        ("dibs_workers",): 0,
    }
    assert {key: found[key] for key in expected} == expected
    assert not any(key[0] == "dibs_forged" for key in found)
