"""One file, many processes."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from dibs.core.exchange import Exchange
from dibs.core.records import Status
from dibs.errors import StoreUnavailable
from tests.stores.driver import LEASE, ids, insert_params, step_write
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("sqlite")


def test_processes_that_start_together_make_one_database(q, spawn):
    racers = [spawn("print('set'); input(); q.put(str(os.getpid()))") for _ in range(6)]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        print(file=racer.stdin, flush=True)
    assert [racer.wait(60) for racer in racers] == [0] * 6
    assert sorted(ids(q.everything())) == sorted(str(racer.pid) for racer in racers)


def test_a_forked_childs_commits_survive_its_parents_close(q, spawn):
    family = spawn("""
        q.put("parent")
        q.counts()
        from_child, to_parent = os.pipe()
        from_parent, to_child = os.pipe()
        if not os.fork():
            q.put("early")
            os.write(to_parent, b".")
            os.read(from_parent, 1)
            q.put("late")
            os._exit(0)
        os.close(to_parent)
        os.read(from_child, 1)
        q.put("meanwhile")
        store.close()
        os.write(to_child, b".")
        sys.exit(os.wait()[1] != 0)
    """)
    assert family.wait(60) == 0
    assert ids(q.everything()) == ["late", "meanwhile", "early", "parent"]


def test_forks_amid_writes_leave_each_child_a_working_store(q, spawn):
    family = spawn("""
        import threading
        done = threading.Event()
        def write():
            while not done.wait(0.001):
                q.claim(names={})
        threading.Thread(target=write).start()
        for n in range(5):
            if not os.fork():
                q.put(f"child{n}")
                os._exit(0)
            os.wait()
        done.set()
    """)
    assert family.wait(60) == 0
    assert q.counts() == {"queued": 5}


def test_a_steady_writer_does_not_starve_another_process(q, spawn):
    hog = spawn(
        """
        for n in range(10**9):
            q.put_many(50, f"{n}-", name="hog")
        """,
        "?sync=normal",
    )
    wait_until(q.counts)
    for n in range(10):
        q.store.exchange(Exchange(), timeout=5)
        seen = q.counts()["queued"]
        wait_until(lambda seen=seen: q.counts()["queued"] > seen + 100)
        q.complete(q.start(f"mine{n}"))
    assert hog.poll() is None
    hog.kill()
    hog.wait()


WAITER = """
    from dibs.stores.sqlite import write_lock
    write_lock._LONGEST_WAIT, place = {longest_wait}, write_lock._Place
    write_lock._SHORTEST_WAIT = 0
    write_lock._Place = lambda *given: (place(*given), print("waiting"))[0]
    print(q.counts())
    q.put(input(), priority=1, delay={delay})
"""


def queue_up(waiter, name):
    waiter.stdout.readline()
    print(name, file=waiter.stdin, flush=True)
    assert waiter.stdout.readline() == "waiting\n"


def test_processes_get_the_write_lock_in_the_order_that_they_asked(q, spawn, connection):
    q.counts()
    # A task with no delay is stored by a single statement, and the others by a transaction.
    waiters = [spawn(WAITER.format(longest_wait=600, delay=n % 2)) for n in range(4)]
    connection.execute("BEGIN IMMEDIATE")
    for n, waiter in enumerate(waiters):
        queue_up(waiter, n)
    connection.rollback()
    assert [waiter.wait(60) for waiter in waiters] == [0] * 4
    assert ids(q.everything()) == ["3", "2", "1", "0"]


def test_a_process_that_froze_while_it_waited_holds_up_nobody_for_long(q, spawn, connection):
    q.counts()
    frozen, other = (spawn(WAITER.format(longest_wait=0.5, delay=0)) for _ in range(2))
    connection.execute("BEGIN IMMEDIATE")
    queue_up(frozen, "frozen")
    frozen.send_signal(signal.SIGSTOP)
    queue_up(other, "other")
    connection.rollback()
    assert other.wait(30) == 0
    assert ids(q.everything()) == ["other"]


def test_a_process_killed_in_a_write_leaves_nothing_of_it(q, spawn):
    victim = spawn("""
        def work(connection):
            q.put_many(2_000, payload=b"x" * 10_000)
            print("writing")
            time.sleep(100)
        store.atomic("a", q.start("a").token, "s", work, 100)
    """)
    victim.stdout.readline()
    victim.kill()
    q.put("b")
    assert ids(q.everything()) == ["b", "a"]


def test_a_held_lock_fails_writes_at_their_deadline_and_lets_reads_through(q, connection):
    q.put("a")
    connection.execute("BEGIN IMMEDIATE")
    with pytest.raises(StoreUnavailable, match="stayed locked"):
        q.store.exchange(Exchange(), timeout=0.05)
    assert q.status("a") is Status.QUEUED
    connection.rollback()
    q.take("a")


def test_whoever_was_stalled_lets_the_others_renew_before_recovering(q, clock, connection):
    job = q.start("a")
    connection.execute("BEGIN IMMEDIATE")
    clock.advance(LEASE)
    thaw = threading.Timer(1.5, connection.rollback)
    thaw.start()
    q.exchange(recover=True)
    thaw.join()
    assert q.renew(job)[0] == "ok"


@pytest.mark.parametrize("mode", ["autocommit", "deferred"])
def test_an_enqueue_on_the_callers_connection_waits_for_the_write_lock(q, connection, mode):
    job = q.start("a")
    connection.isolation_level = None
    connection.row_factory = lambda cursor, row: {"row": row}
    if mode == "deferred":
        connection.execute("BEGIN")
    with ThreadPoolExecutor(1) as pool:
        pending = []

        def work(_):
            pending.append(pool.submit(q.store.enqueue, [insert_params("b")], connection))
            with pytest.raises(TimeoutError):
                pending[0].result(0.2)
            return step_write("a", job.token, "s", b"")

        q.store.atomic("a", job.token, "s", work, 60)
        pending[0].result()
    assert connection.in_transaction == (mode == "deferred")
    connection.commit()
    q.take("b")


def test_a_wait_for_the_turn_ends_with_the_other_write_or_in_time_and_holds_nothing(q, connection):
    q.put("a")
    connection.execute("BEGIN IMMEDIATE")
    q.store.await_write_lock(0.01)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(q.store.await_write_lock, 30)
        with pytest.raises(TimeoutError):
            waiting.result(0.05)
        connection.rollback()
        waiting.result()
    connection.execute("BEGIN IMMEDIATE")
    connection.rollback()
