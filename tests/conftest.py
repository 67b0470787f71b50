import signal

import matplotlib
import pytest
from hypothesis import settings

from diffmagic.compiler import prospects
from tests.notebook import Notebook

matplotlib.use("Agg")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
prospects._PATIENCE = float("inf")  # whether a fit records mustn't depend on the machine's speed
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with interrupts ignored


@pytest.fixture
def nb():
    with Notebook() as notebook:
        yield notebook
