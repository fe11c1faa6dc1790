import gc

import pytest


@pytest.fixture(autouse=True)
def rare_garbage_collection():
    """As the script has it when it is run: a sweep of torch's objects outlasts a small test."""
    usual = gc.get_threshold()
    gc.set_threshold(100_000)
    yield
    gc.set_threshold(*usual)
