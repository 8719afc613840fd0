"""The low-precision copy of a norm's output under autocast."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

import normswap
from tests.models import batch, build, gradients
from tests.support import DEVICE, check_module, randn, randomize


class Readers(nn.Module):
    def __init__(self, count=3, between=lambda self, y: None, after=lambda self, y: None):
        super().__init__()
        self.norm = nn.LayerNorm(64)
        self.linears = nn.ModuleList(nn.Linear(64, 64) for _ in range(count))
        self.between, self.after = between, after

    def forward(self, x):
        y = self.norm(x)
        self.between(self, y)
        out = torch.stack([linear(y) for linear in self.linears]).float() + y
        self.after(self, y)
        return out


def pair(**options):
    stock = randomize(Readers(**options)).to(DEVICE)
    return normswap.patch(copy.deepcopy(stock), kernel="triton"), stock


def forward(module, x):
    with torch.autocast(DEVICE, torch.bfloat16):
        return module(x)


def saved_copies(module, x):
    """How many distinct casts the linear layers keep for their weights' gradients."""
    out = forward(module, x)
    nodes, saved = [out.grad_fn], set()
    for node in nodes:
        nodes += [earlier for earlier, _ in node.next_functions if earlier]
        saved |= {node._saved_mat1.data_ptr()} if node.name() == "AddmmBackward0" else set()
    return len(saved)


@pytest.mark.parametrize("count", [1, 3, 7])
def test_readers_share_one_copy_and_their_gradients_add_up_in_fp32(count):
    (model, stock), x = pair(count=count), randn(4, 10, 64).requires_grad_()
    assert (saved_copies(model, x), saved_copies(stock, x)) == (1, count)
    dy = randn(count, 4, 10, 64)
    # Adding in bf16 would be off by about 1e-2.
    ours, theirs = [
        torch.autograd.grad(forward(m, x), (x, m.norm.weight), dy) for m in (model, stock)
    ]
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-5)
    check_module(model, stock, x, autocast=True)


def test_one_kernel_does_the_adding():
    (model, _), x = pair(), randn(4, 10, 64).requires_grad_()
    out = forward(model, x)
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True
    ) as profile:
        out.backward(torch.ones_like(out))
    adds = [e for e in profile.events() if e.name in ("aten::add", "aten::add_")]
    # The three readers' gradients meet in our kernel, and autograd adds that of the fourth, `+ y`.
    assert len([e for e in adds if e.input_shapes[0] == [4, 10, 64]]) == 1


def hook(self, y):
    y.register_hook(lambda dy: setattr(self, "seen", dy))


def keep(self, y):
    self.kept = y


@pytest.mark.parametrize("options", [{"between": hook}, {"after": hook}, {"after": keep}])
def test_whoever_watches_the_outputs_gradient_sees_all_of_it(options):
    x, seen = randn(4, 10, 64), []
    for module in pair(**options):
        out = forward(module, x)
        if hasattr(module, "kept"):
            module.kept.retain_grad()
        out.sum().backward()
        seen.append(module.kept.grad if hasattr(module, "kept") else module.seen)
    torch.testing.assert_close(*seen)


def test_an_output_changed_in_place_is_cast_again():
    check_module(*pair(between=lambda self, y: y.mul_(3)), randn(4, 10, 64), autocast=True)


def test_a_hooked_reader_and_one_outside_autocast_get_fp32():
    def outside(self, y):
        with torch.autocast(DEVICE, enabled=False):
            dtypes.append(self.linears[1](y).dtype)

    (model, _), dtypes = pair(after=outside), []
    model.linears[0].register_forward_hook(lambda _, args, out: dtypes.append(args[0].dtype))
    forward(model, randn(4, 10, 64))
    assert dtypes == [torch.float32] * 2


def test_double_backward():
    x, results = randn(4, 10, 64).requires_grad_(), []
    for module in pair():
        (dx,) = torch.autograd.grad(forward(module, x).sum(), x, create_graph=True)
        results.append(torch.autograd.grad(dx.square().sum(), x))
    torch.testing.assert_close(*results, rtol=1e-2, atol=1e-2)


def test_no_copy_and_no_hook_without_autocast_or_with_fuse_off():
    (model, _), x = pair(), randn(4, 10, 64).requires_grad_()
    model(x)
    assert not model.linears[0]._forward_pre_hooks
    assert saved_copies(copy.deepcopy(model), x) == 1
    assert saved_copies(normswap.patch(model, kernel="triton", fuse=False), x) == 3


def test_a_norm_writes_no_copy_unless_a_linear_layer_nearby_has_its_width():
    far = nn.Sequential(nn.Sequential(nn.Sequential(nn.LayerNorm(64))), nn.Linear(64, 8))
    near = nn.Sequential(nn.Sequential(nn.LayerNorm(64)), nn.Linear(64, 8))
    models = [normswap.patch(model.to(DEVICE), kernel="triton") for model in (far, near)]
    outputs = [forward(model[0], randn(4, 64)) for model in models]
    assert [y.grad_fn.plan.spec.copy_dtype for y in outputs] == [None, torch.bfloat16]


@pytest.mark.sampled(3)
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(("family", "others"), [("llama", 2), ("bert", 4)])
def test_with_recompute_outputs_are_not_held_and_gradients_are_the_same_bits(
    family, others, autocast, monkeypatch
):
    def noting(x, *parameters):
        alive.add(x.untyped_storage())
        return linear(x, *parameters)

    stock, inputs, held, results, linear = (
        build(family),
        batch(family),
        [],
        [],
        nn.functional.linear,
    )
    monkeypatch.setattr(nn.functional, "linear", noting)
    for recompute in (False, True):
        model, alive = (
            normswap.patch(copy.deepcopy(stock), kernel="triton", recompute=recompute),
            weakref.WeakSet(),
        )
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            loss = model(**inputs).loss
        gc.collect()
        held.append(len(alive))
        loss.backward()
        results.append(gradients(model))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    # Attention's output and a plain activation's do not come from our kernels.
    assert held[1] == others < held[0]


def test_recompute_notices_an_input_changed_in_place():
    model = normswap.patch(Readers().to(DEVICE), kernel="triton", recompute=True)
    model(x := randn(4, 64)).sum().backward()
    out = model(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()
