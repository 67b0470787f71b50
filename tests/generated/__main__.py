"""Check a range of seeds, and print the cells that fail."""

import argparse
import sys

from tests.generated.cells import PARAMETERS, SETUP, cell_for
from tests.generated.comparison import check_eager, check_recomputed, check_replay

parser = argparse.ArgumentParser("python -m tests.generated", description=__doc__)
parser.add_argument("first", type=int)
parser.add_argument("count", type=int)
parser.add_argument("--replay", action="store_true", help="use --compile, and move the parameters")
parser.add_argument("--recompute", action="store_true", help="compare with a run under a tiny tape_budget")
given = parser.parse_args()
check = check_replay if given.replay else check_recomputed if given.recompute else check_eager
failed, compared = [], 0
for seed in range(given.first, given.first + given.count):
    cell = cell_for(seed)
    try:
        compared += check(cell)
    except Exception as error:
        failed.append(seed)
        print(f"# seed {seed}: {type(error).__name__}: {error}\n%%grad {' '.join(PARAMETERS)}\n{cell}\n", flush=True)
if failed:
    print(f"# The cell before each of these:\n{SETUP}\n")
rest = f"had a kink{' or ran eagerly' if given.replay else ''}, and were right as far as they could be compared"
rest = "were too short to recompute" if given.recompute else rest
print(f"{compared} right; {given.count - compared - len(failed)} {rest}; {len(failed)} failed", *failed)
sys.exit(bool(failed))
