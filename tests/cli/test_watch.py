import json

import dibs


def test_watch_follows_a_store_that_is_made_after_it_starts(local_cli):
    with local_cli.start("stats", "--watch", "--every", "50ms", "--json") as watch:
        try:
            assert json.loads(watch.stdout.readline())["counts"]["queued"] == 0
            with dibs.Client() as client:
                client.enqueue("mail")
            assert any(json.loads(line)["counts"]["queued"] == 1 for line in watch.stdout)
        finally:
            watch.kill()


def test_watch_shows_the_pace(local_cli):
    with local_cli.start("stats", "--watch", "--every", "50ms", "--url", "memory://") as watch:
        try:
            assert any("0.0 completed a second" in line for line in watch.stdout)
        finally:
            watch.kill()
