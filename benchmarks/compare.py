"""Measure several versions of dibs in one run, taking turns, and print each against the first.

A version is a git revision, or a folder that holds the package, such as src.
"""

import argparse
import statistics
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import workers
from benchmarks.contenders import CONTENDERS, STORES, dibs
from benchmarks.environments import ROOT, output, say
from benchmarks.races import RACES, install
from benchmarks.rig import Options
from benchmarks.servers import Servers

ROWS = [*RACES, "scaling"]


def source_of(version: str, folder: Path) -> Path:
    if (Path(version) / "dibs").is_dir():
        return Path(version).resolve()
    folder.mkdir()
    output("git", "-C", ROOT, "archive", "--output", folder / "src.tar", version, "src")
    output("tar", "-xf", folder / "src.tar", "-C", folder)
    return folder / "src"


def sample(row: str, store: str, servers: Servers, options: Options, template: str) -> float:
    if row == "defaults":
        who = dibs(store, 8_000, logging=True)
    else:
        ours = [who for who in CONTENDERS if (who.driver, who.store) == ("dibs", store)]
        who = next((who for who in ours if row in who.rows), ours[0])
    template = servers.template(template, partial(install, who, options)) if store == "postgres" else ""
    with servers.fresh(store, template) as place:
        if row == "scaling":
            return workers.napping(store, place.url, options, 4)
        return RACES[row](who, place.url, options)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.compare", description=__doc__)
    parser.add_argument("versions", nargs="+")
    parser.add_argument("--only", nargs="+", choices=ROWS, default=["drain"], help="rows (drain)")
    parser.add_argument("--store", nargs="+", choices=list(STORES), default=list(STORES))
    parser.add_argument("--repeat", type=int, default=7, help="samples of each figure (7)")
    arguments = parser.parse_args()
    options = Options(arguments.repeat, scale=1, timeout=60, here=True)

    with tempfile.TemporaryDirectory(prefix="dibs-versions-") as folder, Servers({}) as servers:
        sources = [source_of(one, Path(folder, str(n))) for n, one in enumerate(arguments.versions)]
        for row in arguments.only:
            for store in arguments.store:
                say(f"measuring {row} on {STORES[store]}")
                samples: list[list[float]] = [[] for _ in sources]
                for turn in range(options.repeat):
                    # The order alternates, so that a slow minute falls on all alike.
                    for n in sorted(range(len(sources)), reverse=bool(turn % 2)):
                        own = replace(options, source=sources[n])
                        samples[n].append(sample(row, store, servers, own, f"version{n}"))
                for version, found in zip(arguments.versions, samples, strict=True):
                    median = statistics.median(found)
                    spread = f"{median:,.2f} ({min(found):,.2f} to {max(found):,.2f})"
                    ratio = median / statistics.median(samples[0])
                    print(f"| {row} | {STORES[store]} | {version} | {spread} | {ratio:.2f}x |", flush=True)


if __name__ == "__main__":
    sys.exit(main())
