import pytest
import torch

from normswap.replay import capture
from tests.replay.stand_in import RecordingPool
from tests.support import DEVICE


@pytest.fixture(autouse=True)
def graphs_on_any_device(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    if DEVICE == "cpu":
        monkeypatch.setattr(capture, "Pool", RecordingPool)
