"""What the tests beside other libraries share: loading a model, and seeing whose kernels ran."""

from collections import Counter

import pytest
import torch
import transformers

import normswap
from tests.folders import save_model
from tests.support import DEVICE

IDS = torch.tensor([[3, 9, 27]])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A Qwen3 with one block, and so five norms."""
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def liger(monkeypatch):
    """Liger, with two repairs that let it run in Triton's interpreter."""
    package = pytest.importorskip("liger_kernel.transformers")
    if DEVICE == "cpu":
        import triton.language as tl

        class LigerSiLUMulFunction(torch.autograd.Function):
            @staticmethod
            def forward(ctx, a, b, *multipliers):
                ctx.save_for_backward(a, b)
                return torch.nn.functional.silu(a) * b

            @staticmethod
            def backward(ctx, dy):
                a, b = ctx.saved_tensors
                silu = torch.nn.functional.silu(a)
                return torch.ops.aten.silu_backward(dy * b, a), dy * silu, None, None

        for name in ("rms_norm", "layer_norm"):
            monkeypatch.setattr(f"liger_kernel.ops.{name}.rsqrt", lambda x: tl.rsqrt(x))
        monkeypatch.setattr(package.swiglu, "LigerSiLUMulFunction", LigerSiLUMulFunction)
    return package


def load(folder, **options):
    transformers.set_seed(0)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def inputs(device=DEVICE):
    return {"input_ids": IDS.to(device), "labels": IDS.to(device)}


def nodes(tensor):
    """How often each autograd node, by name, lies behind `tensor`."""
    seen, waiting = set(), [tensor.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return Counter(node.name().removesuffix("Backward") for node in seen)


def ran(model):
    """The nodes of one forward pass."""
    return nodes(model(**inputs()).loss)


def on_triton(model):
    """How many norms, adds and sites of each kind ran on Triton in their latest call."""
    report = normswap.report(model)
    kinds = [("norm", e) for e in report.swapped] + [("add", e) for e in report.fused]
    kinds += [(entry.computes, entry) for entry in report.sites]
    return Counter(kind for kind, entry in kinds if entry.backend == "triton")
