import pytest

from dibs import NewTask, TaskError

pytestmark = pytest.mark.shared


def test_show_tells_the_whole_story_but_no_token(cli, client):
    task = client.enqueue("charge", {"order": 7}, backoff=0)
    first = client.claim(worker="w1")
    client.log(task, "calling the bank", tries=2)
    client.signal(task, "approval", "granted")
    client.fail(task, first.token, TaskError("CardError", "declined", "Traceback:\n  line 12\n"))
    second = client.claim(worker="w2")

    text = cli("show", task.id).stdout
    for part in ('{"order": 7}', "running on w2", "CardError: declined", "bank tries=2", '"granted"'):
        assert part in text
    assert text.endswith("  Traceback:\n    line 12\n")
    full = cli.json("show", task.id, "--full")
    assert [attempt["outcome"] for attempt in full["attempts"]] == ["failed", "running"]
    assert first.token not in f"{text}{full}" and second.token not in f"{text}{full}"


def test_the_graph_is_a_tree_in_both_directions(cli, client):
    top = client.enqueue("top").id
    middle = client.enqueue("middle", after=top).id
    bottom = client.enqueue("bottom", after=middle).id
    assert f"└─ middle {middle} waiting\n   └─ bottom {bottom} waiting\n" in cli("show", top).stdout
    in_latin = cli("show", bottom, charset="latin-1").stdout
    assert f"`- middle {middle} waiting\n   `- top {top} queued\n" in in_latin


def test_what_is_large_is_cut_short_and_says_so(cli, client):
    last = root = client.enqueue("root", {"text": "x" * 5_000})
    for _ in range(7):
        last = client.enqueue("link", after=last)
    client.enqueue_many(NewTask("leaf", after=root) for _ in range(24))
    text = cli("show", root.id).stdout
    assert "and 15 more" in text and "x" * 5_000 not in text and "--full shows all" in text
    assert "(not followed)" in cli("show", last.id).stdout
    assert "x" * 5_000 in cli("show", root.id, "--full").stdout
