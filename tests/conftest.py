import matplotlib
import pytest
from hypothesis import settings

from diffmagic.compiler import replayed
from tests.notebook import Notebook

matplotlib.use("Agg")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
replayed._WORTH_SECONDS = float("inf")  # whether a fit records mustn't depend on the machine's speed


@pytest.fixture
def nb():
    with Notebook() as notebook:
        yield notebook
