"""Runs each case in a process of its own, and counts the outcomes. The status is 1 if any crashed or was silent."""

import argparse
import collections
import multiprocessing
import pathlib
import re
import sys

import scipy.stats  # noqa: F401 (every process would import it again)

from tests.benchmarks.harness import table
from tests.cases import FOLDER, judge, load
from tests.notebook import Notebook


def tally(pool, cases, replay):
    counts = collections.Counter()
    for case, pending in [(case, pool.apply_async(judge.judge_alone, (case, replay))) for case in cases]:
        try:
            outcome, reason = pending.get(judge.SECONDS + 10)
        except multiprocessing.TimeoutError:
            outcome, reason = "crashed", "its process died, or ran out of time"
        counts[outcome] += 1
        if outcome != "right":
            print(f"{outcome}: {case['id']}: {' '.join(reason.split())[:200]}", file=sys.stderr)
    return counts


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.cases", description=__doc__)
    parser.add_argument("files", nargs="*", type=pathlib.Path, help="paths, or names in tests/cases; by default all")
    parser.add_argument("-k", default="", metavar="REGEX", help="only the cases whose id matches")
    parser.add_argument("--replay", action="store_true", help="compare --compile with eager runs instead")
    parser.add_argument("--jobs", type=int, default=2)
    given = parser.parse_args()
    files = [file if file.exists() else FOLDER / file for file in given.files]
    if missing := [file.name for file in files if not file.is_file()]:
        parser.error(f"no such file: {', '.join(missing)}")
    files = files or sorted(FOLDER.glob("*.toml")) + [FOLDER / "calls.txt"] * (not given.replay)
    chosen = {file: [case for case in load(file) if re.search(given.k, case["id"])] for file in files}
    if not any(chosen.values()):
        parser.error("no case matches")
    with Notebook():  # the processes inherit a shell that has started
        pass
    with multiprocessing.get_context("fork").Pool(given.jobs, maxtasksperchild=1) as pool:
        counts = {f"`{file.name}`": tally(pool, cases, given.replay) for file, cases in chosen.items() if cases}
    counts["All"] = total = sum(counts.values(), collections.Counter())
    outcomes = judge.REPLAY_OUTCOMES if given.replay else judge.OUTCOMES
    rows = [[name, found.total(), *(found[outcome] for outcome in outcomes)] for name, found in counts.items()]
    table(["File", "Cases", *map(str.capitalize, outcomes)], rows)
    return bool(total["crashed"] or total["silent"])


if __name__ == "__main__":
    sys.exit(main())
