import matplotlib
import pytest
from hypothesis import settings

from tests.notebook import Notebook

matplotlib.use("Agg")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def nb():
    with Notebook() as notebook:
        yield notebook
