import weakref

import pytest
import torch

from normswap.replay import capture
from normswap.replay.graphs import Graphs
from tests.replay.stand_in import RecordingPool
from tests.support import DEVICE


@pytest.fixture(autouse=True)
def graphs_on_any_device(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    if DEVICE == "cpu":
        monkeypatch.setattr(capture, "Pool", RecordingPool)


@pytest.fixture
def replayed(monkeypatch):
    """Gets an entry for each forward graph that runs."""
    calls, forward = [], Graphs.forward
    monkeypatch.setattr(Graphs, "forward", lambda *a: calls.append(1) or forward(*a))
    return calls


@pytest.fixture
def pools(monkeypatch):
    """Those that are alive."""
    alive, make = weakref.WeakSet(), capture.Pool.__init__
    monkeypatch.setattr(capture.Pool, "__init__", lambda p, *a: alive.add(p) or make(p, *a))
    return alive
