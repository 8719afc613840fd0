import functools
import logging
import os
from unittest import mock

import pytest

import normswap
from tests.folders import save_model


@pytest.fixture(autouse=True)
def as_its_own_process():
    """The recipes run in this process, and Lightning leaves its seed in the environment."""
    logger = logging.getLogger("lightning.pytorch")
    level = logger.level
    with mock.patch.dict(os.environ):
        yield
    logger.setLevel(level)


@pytest.fixture
def on_triton(monkeypatch):
    """`auto` would leave these tiny models to PyTorch."""
    for name in ("NormSwap", "patch"):
        forced = functools.partial(getattr(normswap, name), kernel="triton")
        monkeypatch.setattr(normswap, name, forced)


@pytest.fixture(scope="session")
def language_model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))
