"""Fixtures shared by tests/ and compile_tests/."""

import os
from collections.abc import Iterator

import pytest
import torch

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(2)  # The workers share the cores.

_NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=_NEEDS_GPU)])
def device(request: pytest.FixtureRequest) -> str:
    return request.param


@pytest.fixture(params=[pytest.param("cuda", marks=_NEEDS_GPU)])
def cuda(request: pytest.FixtureRequest) -> str:
    return request.param


@pytest.fixture
def deterministic() -> Iterator[None]:
    """Deterministic mode. It also fills new tensors with NaN, which exposes unwritten outputs."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)
