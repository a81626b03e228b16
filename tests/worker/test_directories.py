"""A worker keeps its first working directory and its one SQLite file."""

import os
import shutil

import pytest

import dibs
from tests.support.waiting import wait_until
from tests.worker import apps

pytestmark = pytest.mark.stores("sqlite")

WANDERS = """
    sys.path.append("lib")
    app.task(name="publish")(lambda: os.getcwd())

    @app.task(max_attempts=1)
    def build():
        os.chdir("checkout")
        import late
        app.client.enqueue("publish")
        dibs.Client().enqueue("publish")
        subprocess.run([sys.executable, "-c", "import dibs; dibs.Client().enqueue('publish')"], check=True)
"""


@pytest.mark.parametrize("flags", [["--max-tasks=3"], ["--processes=0", "--reload"]])
def test_a_handlers_chdir_moves_neither_the_queue_nor_later_tasks(fleet, tmp_path, flags):
    (tmp_path / "checkout").mkdir(), (tmp_path / "lib").mkdir(), (tmp_path / "lib/late.py").touch()
    with dibs.Client(f"sqlite:///{tmp_path}/here.db", namespace=fleet.namespace) as client:
        task = client.enqueue("build")
        apps.drain(fleet, WANDERS, "--concurrency=1", *flags, url="sqlite:///here.db")
        assert client.result(task, 0) is None
        assert [task.result for task in client.list(name="publish")] == [str(tmp_path)] * 3
    assert os.listdir(tmp_path / "checkout") == []


def test_a_directory_that_is_gone_is_named_and_one_that_is_replaced_is_followed(client, fleet, tmp_path):
    release = tmp_path / "release"

    def deploy(version):
        (staged := tmp_path / "staged").mkdir()
        apps.write(staged, "app.task(name='version')(lambda: open('version').read())")
        (staged / "version").write_text(version)
        staged.rename(release)

    deploy("1")
    fleet.start("--max-tasks=3", target="shop:app", cwd=release)
    assert client.result(client.enqueue("version"), 60) == "1"
    shutil.rmtree(release)
    deploy("2")
    assert client.result(client.enqueue("version"), 60) == "2"
    shutil.rmtree(release)
    client.enqueue("version", max_attempts=1)
    wait_until(lambda: f"the working directory {release} is gone" in fleet.log)
    deploy("3")
    assert client.result(client.enqueue("version"), 60) == "3"
