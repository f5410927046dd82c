import pytest
import torch
from hypothesis import settings

import reliamatch

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def digits():
    return reliamatch.load_benchmark("digits")


@pytest.fixture(scope="session")
def cpu():
    return reliamatch.Runtime.detect("cpu")


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    """The test networks are so small that a second thread only adds waiting."""
    torch.set_num_threads(1)
