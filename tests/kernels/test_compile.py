import pytest
import torch
from triton.backends.nvidia.driver import CudaLauncher

from normswap import torch_internals
from normswap.kernels import launcher
from tests.support import check_norm, needs_gpu, python, randn


@pytest.mark.parametrize(
    ("what", "card"),
    [
        *[("every_feature", card) for card in ("sm_80", "sm_90", "gfx942")],
        *[("usual_configurations", card) for card in ("sm_86", "sm_90")],
    ],
)
def test_kernels_compile_and_fit_the_card(what, card):
    done = python("tests/kernels/ahead_of_time.py", what, card, env={"TRITON_INTERPRET": None})
    assert set(done.stdout.splitlines()) == {"ok"}


def test_the_private_names_that_we_use_have_not_moved():
    assert torch_internals.MISSING == []
    assert launcher.calling_convention(CudaLauncher) != "unknown"


@needs_gpu
@pytest.mark.parametrize("convention", ["launcher", "unknown"])
def test_the_slower_ways_to_launch_work_too(convention, monkeypatch):
    monkeypatch.setattr(launcher, "calling_convention", lambda _: convention)
    monkeypatch.setattr(launcher, "_entry_point", launcher._entry_point.__wrapped__)
    check_norm("layer", randn(len(convention), 72, dtype=torch.bfloat16), *randn(2, 72))
