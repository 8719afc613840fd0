import dataclasses
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from normswap import functional, torch_internals
from normswap.launch import driver as cuda
from normswap.launch import pointwise
from normswap.launch.compile import device_properties
from normswap.layout import meta_of
from tests.support import check_norm, needs_gpu, python, randn


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("what", "card"),
    [
        *[("every_feature", card) for card in ("sm_80", "sm_90", "gfx942")],
        *[("usual_lora", card) for card in ("sm_86", "sm_90")],
        *[("usual_experts", card) for card in ("sm_86", "sm_90")],
        *[("usual_moves", card) for card in ("sm_75", "sm_90")],
        *[("usual_fusions", card) for card in ("sm_90", "sm_90, fast memory")],
        *[("usual_configurations", card) for card in ("sm_86", "sm_90", "sm_90, fast memory")],
        *[
            (f"usual_{what}", card)
            for what in ("configurations", "fusions", "lora", "experts")
            for card in ("sm_75", "sm_80", "sm_89", "sm_120")
        ],
    ],
)
def test_kernels_compile_and_fit_the_card(what, card):
    done = python("tests/launch/ahead_of_time.py", what, card, env={"TRITON_INTERPRET": None})
    assert set(done.stdout.splitlines()) == {"ok"}


def test_the_private_names_that_we_use_have_not_moved():
    assert torch_internals.MISSING == []


@needs_gpu
@pytest.mark.skipif(torch.version.hip is not None, reason="needs NVIDIA's driver")
def test_nvidia_cards_are_launched_through_the_driver():
    y = functional.rms_norm(randn(3, 72).requires_grad_(), kernel="triton")
    assert y.grad_fn.plan.launch.runs[0].__module__ == cuda.__name__


@needs_gpu
def test_tritons_own_launcher_works_too(monkeypatch):
    monkeypatch.setattr(cuda, "library", lambda: None)
    check_norm("layer", randn(11, 72, dtype=torch.bfloat16), *randn(2, 72))


@needs_gpu
@pytest.mark.parametrize(("rows", "bandwidth"), [(1201, 1e12), (1202, 1e13)])
@pytest.mark.parametrize("width", [128, 768, 3584, 8192])
@pytest.mark.parametrize("kind", ["rms", "layer"])
def test_the_tiles_for_slow_and_for_fast_memory_are_accurate(kind, width, rows, bandwidth):
    """Each has its own row count, so that it does not find the other's plan."""
    x, parameters = randn(rows, width, dtype=torch.bfloat16), randn(2, width, dtype=torch.bfloat16)
    card = dataclasses.replace(device_properties(x.device), bandwidth=bandwidth)
    assert card.has_fast_memory == (bandwidth == 1e13)
    with mock.patch("normswap.launch.compile.device_properties", return_value=card) as asked:
        check_norm(kind, x, *parameters[: 1 + (kind == "layer")])
    assert asked.called


@needs_gpu
def test_threads_share_a_plan():
    xs, weight = randn(4, 300, 40, 64), randn(64)
    expected = functional.rms_norm(xs, weight, kernel="triton")

    def work(batches):
        return [functional.rms_norm(x, weight, kernel="triton") for x in batches]

    # With memory in the allocator's cache, a new thread's first CUDA call is our launch.
    work(xs[0])
    with ThreadPoolExecutor(len(xs)) as pool:
        results = list(pool.map(work, xs))
    assert torch.equal(torch.stack([torch.stack(ys) for ys in results]), expected)


@needs_gpu
def test_a_refused_launch_raises():
    x = randn(3, 72)
    card = device_properties(x.device)
    launch = pointwise.launch(pointwise.IO(meta_of(x)), pointwise.Numbers(), card)
    with pytest.raises(RuntimeError, match="invalid argument"):
        dataclasses.replace(launch, grid=(1, 2**20)).bind(card, {"out": 0})([x])
