"""How often the 95% band of %%uncertainty --from fit holds the true curve, over simulated data sets.

python -m tests.benchmarks.intervals [--sets N]
"""

import argparse

from tests.benchmarks.harness import table
from tests.notebook import Notebook
from tests.uncertainty.test_answers import covered

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=1000)
    sets = parser.parse_args().sets
    with Notebook() as nb:
        shares = [f"{hits / sets:.1%}" for hits in covered(nb, sets)]
    table(["Data sets", "At the data's start", "In their middle", "Beyond their end"], [[f"{sets:,}", *shares]])
