"""A later PyTorch may drop a private or deprecated name. normswap must then still be right."""

import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import normswap
from normswap import torch_internals
from normswap.runtime import modes
from tests.blocks import PreNorm
from tests.support import DEVICE, python, randn

PROGRAM = """
import copy, torch
from torch import nn
from torch.autograd import forward_ad

# As if PyTorch had renamed them. Its own code is left working.
call = nn.Module._call_impl
nn.Module.__call__ = lambda self, *args, **kwargs: call(self, *args, **kwargs)
del nn.Module._call_impl, nn.Module._compiled_call_impl, torch.get_autocast_gpu_dtype
level = vars(forward_ad).pop("_current_level")
import normswap
from normswap import torch_internals
from tests.blocks import PreNorm
from tests.support import DEVICE

stock, x = PreNorm(8).to(DEVICE), torch.randn(2, 8, device=DEVICE)
model = normswap.patch(copy.deepcopy(stock), kernel="triton")
for _ in range(2):
    torch.testing.assert_close(model(x), stock(x))
    print(*{entry.backend for entry in normswap.report(model).swapped})
    forward_ad._current_level = level
print(*sorted(torch_internals.MISSING))
"""


def test_without_these_names_a_patched_model_still_matches_stock():
    unknown_level, known_level, missing = python("-c", PROGRAM).stdout.splitlines()
    assert (unknown_level, known_level) == ("pytorch", "triton")
    assert missing.split() == [
        "autograd.forward_ad._current_level",
        "nn.Module._call_impl",
        "nn.Module._compiled_call_impl",
    ]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "name", ["_C._len_torch_dispatch_stack", "_C._autograd._top_saved_tensors_default_hooks"]
)
def test_if_modes_or_hooks_cannot_be_seen_no_kernel_runs(name):
    owner, _, last = f"torch.{name}".rpartition(".")
    program = f"""
import torch
found = vars({owner}).pop("{last}")
import normswap.torch_internals
{owner}.{last} = found
from tests.blocks import PreNorm
from tests.support import DEVICE
model = normswap.patch(PreNorm(8).to(DEVICE), kernel="triton")
model(torch.randn(2, 8, device=DEVICE))
print(*{{entry.reason for entry in normswap.report(model).swapped}})
"""
    assert f"lacks `{name}`" in python("-c", program).stdout


def test_inside_a_checkpoint_that_cannot_be_read_no_kernel_runs(monkeypatch):
    for module in (torch_internals, modes):
        monkeypatch.setattr(module, "checkpoint_of", lambda pack: None)
    monkeypatch.setattr(
        "normswap.runtime.modes.sees_checkpoints", torch_internals.sees_checkpoints.__wrapped__
    )
    stock, x = PreNorm(8).to(DEVICE), randn(2, 8).requires_grad_()
    model, found = normswap.patch(copy.deepcopy(stock), kernel="triton"), []
    for each in (model, stock):
        y = checkpoint(each, x, use_reentrant=False)
        for module in each.modules():
            module.register_forward_hook(lambda *_: None)
        found.append(torch.autograd.grad(y.square().sum(), x))
    torch.testing.assert_close(*found, rtol=0, atol=0)
    assert all("checkpoint" in entry.reason for entry in normswap.report(model).swapped)
