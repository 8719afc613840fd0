"""Under autocast, a norm writes the low-precision cast only if linear layers alone read it."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import normswap
from tests.models import batch, build
from tests.support import DEVICE, check_module, randn, randomize

D = 64


class Projections(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(D, D) for _ in range(3))
        self.seen = []

    def look(self, y):
        self.seen.append(y.dtype)

    def forward(self, y):
        shape = y.shape[:-1]
        return (self.q(y) * torch.sigmoid(self.k(y)) + self.v(y)).view(*shape, D)


class Block(nn.Module):
    def __init__(self, inner=Projections):
        super().__init__()
        self.first, self.second = nn.LayerNorm(D), nn.LayerNorm(D)
        self.attention, self.mlp = inner(), inner()

    def forward(self, x):
        h = self.first(x)
        h = self.attention(y=h)
        x = x + h
        return x + self.mlp(self.second(x))


def pair(inner=Projections, block=Block):
    stock = randomize(block(inner)).to(DEVICE)
    return normswap.patch(copy.deepcopy(stock), kernel="triton"), stock


def forward(module, *args, **kwargs):
    with torch.autocast(DEVICE, torch.bfloat16):
        return module(*args, **kwargs)


def saved_inputs(out):
    """How many distinct tensors the linear layers keep for their weights' gradients."""
    nodes, saved = [out.grad_fn], set()
    for node in nodes:
        nodes += [earlier for earlier, _ in node.next_functions if earlier and earlier not in nodes]
        name = {"AddmmBackward0": "_saved_mat1", "MmBackward0": "_saved_self"}.get(node.name())
        saved |= {getattr(node, name).data_ptr()} if name else set()
    return len(saved)


def test_linear_layers_share_the_cast_that_the_norm_writes():
    (model, stock), x = pair(), randn(4, 10, D).requires_grad_()
    assert [saved_inputs(forward(each, x)) for each in (model, stock)] == [2, 6]
    check_module(model, stock, x, autocast=True)
    with torch.no_grad():
        without_gradients = forward(model, x)
    assert without_gradients.equal(forward(model, x))
    assert not any(m._forward_pre_hooks or m._forward_hooks for m in model.modules())


def test_in_fp16_their_gradients_add_up_in_fp32():
    model, x = pair()[0], randn(4, 10, D).requires_grad_()
    with torch.autocast(DEVICE, torch.float16):
        assert saved_inputs(model(x)) == 6


@pytest.mark.parametrize(("family", "fewer"), [("qwen3", 6), ("llama", 6), ("vit", 4)])
def test_real_blocks_share_it(family, fewer):
    stock, inputs = build(family), batch(family)
    model = normswap.patch(copy.deepcopy(stock), kernel="triton")
    ours, theirs = [saved_inputs(forward(each, **inputs).loss) for each in (model, stock)]
    assert ours == theirs - fewer


class Passes(Projections):
    def forward(self, y):
        self.look(y)
        return self.q(y)


class Aliases(Projections):
    def forward(self, y):
        other = y
        self.seen.append(other.dtype)
        return self.q(y)


class ReadsDtype(Projections):
    def forward(self, y):
        self.seen.append(y.dtype)
        return self.q(y)


class Captures(Projections):
    def forward(self, y):
        self.seen += [y.dtype for _ in range(1)]
        return self.q(y)


class Reflects(Projections):
    def forward(self, y):
        self.seen.append(locals()["y"].dtype)
        return self.q(y)


class Branches(Projections):
    def forward(self, y):
        if not self.training:
            y = self.k(y)
        self.seen.append(y.dtype)
        return self.q(y)


class LeavesAutocast(Projections):
    def forward(self, y):
        with torch.autocast(DEVICE, enabled=False):
            self.seen.append(self.k(y).dtype)
        return self.q(y)


class Decorated(Projections):
    @torch.autocast(DEVICE, enabled=False)
    def forward(self, y):
        self.seen.append((q := self.q(y)).dtype)
        return q


class Writes(Projections):
    """On a GPU, nothing records this write."""

    def forward(self, y):
        torch._foreach_mul_([y.data], 3)
        self.seen.append(y.dtype)
        return self.q(y)


@pytest.mark.parametrize(
    "inner",
    [Passes, Aliases, ReadsDtype, Captures, Reflects, Branches, LeavesAutocast, Decorated, Writes],
)
def test_any_other_reader_gets_fp32(inner):
    (model, stock), x = pair(inner), randn(4, 10, D)
    check_module(model, stock, x, autocast=True)
    assert {*model.attention.seen, *model.mlp.seen} == {torch.float32}


class Loops(Projections):
    def forward(self, y):
        total = 0
        for _ in range(200):
            total = total + self.q(y).float()
        return total / 200


def test_the_gradients_of_a_loop_add_up_in_fp32():
    (model, stock), x = pair(Loops), randn(4, 10, D).requires_grad_()
    check_module(model, stock, x, autocast=True)
    assert saved_inputs(forward(model, x)) == saved_inputs(forward(stock, x))


class Quantizing(nn.Linear):
    def forward(self, x):
        self.seen.append(x.dtype)
        return super().forward(x)


def hook_on(name, kind="register_forward_pre_hook"):
    def add(model, seen, monkeypatch):
        module = model.get_submodule(name)
        getattr(module, kind)(lambda _, *given: seen.append(given[-1][0].dtype))

    return add


def subclass_of_linear(model, seen, monkeypatch):
    model.mlp.k.__class__, model.mlp.k.seen = Quantizing, seen


def replaced_linear(model, seen, monkeypatch):
    def linear(x, *parameters, original=F.linear):
        seen.append(x.dtype)
        return original(x, *parameters)

    monkeypatch.setattr(F, "linear", linear)


@pytest.mark.parametrize(
    "change",
    [
        hook_on("mlp"),
        hook_on("mlp.v"),
        hook_on("second", "register_forward_hook"),
        subclass_of_linear,
        replaced_linear,
    ],
)
def test_so_does_code_that_comes_after_the_first_step(change, monkeypatch):
    (model, _), x, seen = pair(), randn(4, 10, D), []
    forward(model, x).sum().backward()
    change(model, seen, monkeypatch)
    forward(model, x)
    assert set(seen) == {torch.float32}


def test_a_norm_that_is_called_from_outside_returns_fp32():
    assert forward(pair()[0].first, randn(4, D)).dtype is torch.float32


def test_a_selective_checkpoint_that_saves_everything():
    def contexts():
        return create_selective_checkpoint_contexts(lambda *args, **kwargs: True)

    (model, _), x = pair(), randn(4, 10, D).requires_grad_()
    # Autocast's cache would make the two runs of stock differ too.
    with torch.autocast(DEVICE, torch.bfloat16, cache_enabled=False):
        outputs = model(x), checkpoint(model, x, use_reentrant=False, context_fn=contexts)
    found = [torch.autograd.grad(y.square().sum(), [x, *model.parameters()]) for y in outputs]
    torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("recompute", [False, True])
def test_a_model_scripts_after_a_step_under_autocast(recompute):
    stock, x = nn.Sequential(nn.LayerNorm(D), nn.Linear(D, D)).to(DEVICE), randn(4, D)
    model = normswap.patch(copy.deepcopy(stock), kernel="triton", recompute=recompute)
    forward(model, x).sum().backward()
    torch.testing.assert_close(torch.jit.script(model)(x), stock(x))


def test_checkpointed_bert_holds_no_more_activations_than_stock():
    stock, inputs, held = build("bert").train(), batch("bert"), []
    stock.gradient_checkpointing_enable()
    for model in (normswap.patch(copy.deepcopy(stock), kernel="triton"), stock):
        before = weakref.WeakSet(
            o.untyped_storage() for o in gc.get_objects() if type(o) is torch.Tensor
        )
        loss = forward(model, **inputs).loss
        gc.collect()
        tensors = [o for o in gc.get_objects() if type(o) is torch.Tensor and o.shape == (2, 8, 64)]
        held.append(
            sum(t.dtype is torch.bfloat16 and t.untyped_storage() not in before for t in tensors)
        )
        del loss, tensors
    assert held[0] <= held[1]
