"""Pickled patched models, of earlier releases and of this one."""

import pickle
import pickletools
from pathlib import Path

import pytest
import torch

import normswap
from normswap.reasons import Reason
from normswap.replay import stack as replay
from normswap.unpad import stack as unpad
from tests.models import backends, batch, build, gradients, step
from tests.support import DEVICE

STORED = sorted((Path(__file__).parent / "pickles").glob("*/*.pt"))


@pytest.mark.parametrize("path", STORED, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_released_pickle_loads_runs_and_unpatches(path):
    stored = torch.load(path, map_location=DEVICE, weights_only=False)
    model, x = stored["model"], stored["input"]
    if path.parent.name != "8f8448e":
        assert not any("normswap" in module._forward_pre_hooks for module in model.modules())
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


@pytest.mark.parametrize("path", STORED, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_released_pickle_replays_and_unpads_only_if_it_did(path):
    stored = torch.load(path, map_location=DEVICE, weights_only=False)
    model, did = stored["model"].train(), path.stem == "replay"
    could_unpad = path.parent.name not in ("8f8448e", "eed4871", "5a99d9c")
    assert any(map(unpad.Stack.of, model.modules())) == (did and could_unpad)
    stacks = filter(None, map(replay.Stack.of, model.modules()))
    assert [stack.is_forced for stack in stacks] == [True] * did
    if did:
        for _ in range(4):
            model(stored["input"]).square().sum().backward()
        assert not any("forward" in vars(block) for block in model)
        reasons = [e.reason for e in normswap.report(model).sites if e.computes == "replay"]
        assert reasons == ["" if DEVICE == "cuda" else str(Reason.NOT_CUDA("cpu"))] * 2


@pytest.mark.parametrize("release", sorted({path.parent for path in STORED}), ids=lambda p: p.name)
def test_a_released_report_prints_and_a_released_callback_patches(release):
    report, callback = pickle.loads((release / "objects.pkl").read_bytes())
    model = torch.nn.Sequential(torch.nn.LayerNorm(16))
    with pytest.warns(UserWarning, match="norm1"):
        callback._patch(model, is_main=True)
    assert report == normswap.report(model) and str(report) == str(normswap.report(model))
    options = {"kernel": "triton", "fuse": False, "exclude": "norm1", "strict": True}
    replay = False if release.name == "5a99d9c" else None
    assert callback.options == normswap.NormSwap(**options, replay=replay).options


@pytest.mark.parametrize(("option", "forced"), [(None, [False]), (True, [True]), (False, [])])
def test_a_new_pickle_keeps_its_choice_of_replay(option, forced):
    twin = pickle.loads(pickle.dumps(normswap.patch(build("llama"), replay=option)))
    stacks = filter(None, map(replay.Stack.of, twin.modules()))
    assert [stack.is_forced for stack in stacks] == forced


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_hook_that_the_first_release_left_is_harmless():
    path = Path(__file__).parent / "pickles/8f8448e/qwen3.pt"
    model = torch.load(path, map_location=DEVICE, weights_only=False)["model"]
    linear = next(module for module in model.modules() if module._forward_pre_hooks)
    x = torch.ones(2, linear.in_features, device=DEVICE)
    compiled = torch.compile(lambda x: linear(x), backend="eager", fullgraph=True)
    twins = [torch.jit.script(linear), compiled, pickle.loads(pickle.dumps(linear))]
    assert all(twin(x).equal(linear.forward(x)) for twin in (*twins, linear))
    assert not linear._forward_pre_hooks


def test_a_new_pickle_names_one_module_of_ours():
    model = normswap.patch(build("qwen3"), kernel="triton", exclude="q_norm", recompute=True)
    step(model, batch("qwen3"), autocast=True)
    data = pickle.dumps([model, type(model.model.norm)], protocol=2)
    named = {name for op, name, _ in pickletools.genops(data) if op.name == "GLOBAL"}
    assert {name.split()[0] for name in named if "normswap" in name} == {"normswap.swap.pickles"}
    twin = pickle.loads(data)[0]
    step(twin, batch("qwen3"), autocast=True)
    assert normswap.report(twin) == normswap.report(model)
