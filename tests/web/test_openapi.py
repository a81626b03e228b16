import subprocess
import sys

import pytest

import dibs
from dibs.core.options import Options
from dibs.web import create_app, messages


def test_the_api_takes_every_option_that_can_cross_a_network():
    assert Options.__annotations__.keys() - messages.Enqueue.__struct_fields__ == {"connection"}


@pytest.mark.stores("memory")
@pytest.mark.parametrize(
    ("phases", "examples"), [("fuzzing", 3), pytest.param("coverage,fuzzing", 200, marks=pytest.mark.long)]
)
@pytest.mark.timeout(900)
def test_the_server_keeps_to_its_document(client, serve, tmp_path, phases, examples):
    client.enqueue_many(dibs.NewTask("job") for _ in range(50))
    site = create_app(client, token="secret")
    site.state.dibs.long_poll.close()  # or each generated claim would wait for up to a minute
    command = [
        *(sys.executable, "-m", "schemathesis.cli", "run", f"{serve(site)}/api/v1/openapi.json"),
        *("--header", "Authorization: Bearer secret", "--seed", "1", "--max-examples", str(examples)),
        *("--phases", phases, "--suppress-health-check", "all"),
        # A schema cannot say that a parent must exist, or that delay and run_at exclude each other.
        *("--checks", "all", "--exclude-checks", "positive_data_acceptance"),
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert client.count() > 50
