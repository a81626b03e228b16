"""One environment for each contender, and the programs that they need."""

import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
HOME = ROOT / ".tools" / "benchmarks"
REQUIREMENTS = ROOT / "benchmarks" / "requirements"
DRIVERS = ROOT / "benchmarks" / "drivers"


class Failed(Exception):
    """A measurement that could not be made. It is reported in the figure's place."""


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def output(*command: object, timeout: float = 900, env: dict[str, str] | None = None) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, text=True, timeout=timeout, env=env)
    if done.returncode:
        raise Failed(f"{Path(words[0]).name} exited with {done.returncode}:\n{done.stderr[-2000:]}")
    return done.stdout.strip()


def program(name: str, package: str) -> str:
    """Find a program, or install its conda-forge package, and put its folder on PATH."""
    folders = [*ROOT.glob(".tools/*/bin"), *sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)]
    found = shutil.which(name, path=os.pathsep.join([*os.get_exec_path(), *map(str, folders)]))
    if not found:
        found = str(_from_conda(package, ROOT / ".tools" / package) / name)
    if not shutil.which(name):
        os.environ["PATH"] += os.pathsep + str(Path(found).parent)
    return found


def _from_conda(package: str, prefix: Path) -> Path:
    if not shutil.which("micromamba"):
        raise Failed(f"{package} is missing: install it, or install micromamba and run again")
    say(f"installing {package}")
    output("micromamba", "create", "-qy", "-p", prefix, "--override-channels", "-c", "conda-forge", package)
    return prefix / "bin"


def _python() -> str:
    """One Python for all, of the oldest version that every peer runs on."""
    for candidate in (HOME / "python" / "bin" / "python3.12", "python3.12"):
        if (found := shutil.which(candidate)) and not subprocess.run(
            [found, "-c", "import ensurepip"], capture_output=True
        ).returncode:
            return found
    if shutil.which("uv") and not shutil.which("micromamba"):
        output("uv", "python", "install", "3.12")
        return output("uv", "python", "find", "--system", "3.12")
    return str(_from_conda("python=3.12", HOME / "python") / "python3.12")


def queue_of(driver: str) -> str:
    """The queue whose environment a driver runs in. `dibs_runs` is a driver of `dibs`."""
    return driver.partition("_")[0]


def on_node(driver: str) -> bool:
    """Whether the driver is in JavaScript, and its requirements are npm packages."""
    return (DRIVERS / f"{driver}.js").exists()


@cache
def interpreter(driver: str) -> str:
    """The Python or Node that runs a driver, with its requirements installed."""
    folder, listing = HOME / driver, REQUIREMENTS / f"{driver}.txt"
    wanted = listing.read_text() + ((ROOT / "constraints.txt").read_text() if driver == "dibs" else "")
    runner = program("node", "nodejs") if on_node(driver) else str(folder / "bin" / "python")
    stamp = folder / ".installed"
    if not (stamp.exists() and stamp.read_text() == wanted and Path(runner).exists()):
        say(f"installing the environment of {driver}")
        if on_node(driver):
            folder.mkdir(parents=True, exist_ok=True)
            output("npm", "install", "--prefix", folder, "--no-package-lock", *wanted.split())
        else:
            if not stamp.exists() or not Path(runner).exists():
                output(_python(), "-m", "venv", "--clear", folder)
            output(runner, "-m", "pip", "install", "-q", "-r", listing)
        stamp.write_text(wanted)
    return runner


def variables(source: Path = ROOT / "src", driver: str = "dibs") -> dict[str, str]:
    """For every process that is measured: the checkout's live source, and cached bytecode."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("DIBS_", "PYTHON"))}
    return kept | {
        "PYTHONPATH": os.pathsep.join([str(source), str(ROOT)]),
        "NODE_PATH": str(HOME / driver / "node_modules"),
    }
