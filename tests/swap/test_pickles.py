"""Patched models that earlier releases pickled."""

from pathlib import Path

import pytest
import torch

import normswap
from tests.models import backends, gradients
from tests.support import DEVICE

STORED = sorted((Path(__file__).parent / "pickles").glob("*/*.pt"))


@pytest.mark.parametrize("path", STORED, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_released_pickle_loads_runs_and_unpatches(path):
    stored = torch.load(path, map_location=DEVICE, weights_only=False)
    model, x = stored["model"], stored["input"]
    torch.testing.assert_close(model(x), stored["output"], rtol=1e-4, atol=1e-4)
    found = normswap.report(model)
    assert [len(found.swapped), len(found.skipped), len(found.fused)] == stored["counts"]
    assert backends(model) == {"pytorch" if path.stem == "auto" else "triton"}

    results = []
    for _ in range(2):
        model.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16):
            model(x).float().sin().sum().backward()
        results.append(torch.cat([g.flatten() for g in gradients(model).values()]))
        normswap.unpatch(model)
    assert (results[0] - results[1]).norm() <= 0.03 * results[1].norm()
    assert not any(module._forward_pre_hooks for module in model.modules())
