"""Backwards that do more than return gradients, come late or twice, or find something changed."""

import contextlib
import contextvars
import copy
import functools
import types

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import normswap
from normswap.replay import pooling
from normswap.replay.reasons import ReplayReason
from tests import models
from tests.replay.support import (
    Bare,
    Block,
    Tower,
    assert_refused,
    assert_replayed,
    assert_same_bits,
    autocast,
    checkpointed,
    finish,
    in_every_mode,
    inputs,
    llama,
    plain_step,
    reasons,
    replays,
    tokens,
    trained,
    with_and_without_checkpoints,
)
from tests.replay.test_models import build, training, with_lora
from tests.support import DEVICE

STRENGTH = contextvars.ContextVar("strength", default=1.0)


class Tiles(torch.autograd.Function):
    """As DeepSpeed's tiled MLP: the weights get their gradients from an inner backward."""

    @staticmethod
    def forward(ctx, mlp, x):
        ctx.compute = functools.partial(type(mlp).forward, mlp)
        ctx.save_for_backward(x)
        return torch.cat([ctx.compute(tile) for tile in x.chunk(2)])

    @staticmethod
    @torch.enable_grad()
    def backward(ctx, gradient):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        for tile, share in zip(x.chunk(2), gradient.chunk(2), strict=True):
            torch.autograd.backward(ctx.compute(tile), share)
        return None, x.grad


@pytest.mark.sampled(5)
@in_every_mode
@pytest.mark.parametrize("adapted", [False, True])
def test_a_tiled_mlp_goes_on_training(adapted, reentrant):
    def tile(model):
        for name, module in model.named_modules():
            if name.endswith(".mlp"):
                module.forward = types.MethodType(lambda mlp, x: Tiles.apply(mlp, x), module)
        return model

    def script(model, step):
        result = finish(model, model(**models.batch("llama")).loss)
        assert any(".mlp." in name for name in result["gradients"])
        return result

    model = build("llama", reentrant)
    model.enable_input_require_grads()
    model = with_lora(model, dropout=0.0) if adapted else model
    assert_refused(assert_same_bits(model, script, prepare=tile), ReplayReason.INNER_BACKWARD)


class Marking(torch.autograd.Function):
    """As Megatron's linear layers, which leave a flag or their gradient on the weight."""

    @staticmethod
    def forward(ctx, h, weight, keeps_gradient):
        ctx.weight, ctx.keeps_gradient = weight, keeps_gradient
        ctx.save_for_backward(h)
        return h * weight

    @staticmethod
    def backward(ctx, gradient):
        own = (gradient * ctx.saved_tensors[0]).sum((0, 1))
        ctx.weight.mark = own if ctx.keeps_gradient else True
        return gradient * ctx.weight, None if ctx.keeps_gradient else own, None


@in_every_mode
@pytest.mark.parametrize("keeps_gradient", [False, True])
@pytest.mark.parametrize("is_cleared", [False, True])
@pytest.mark.sampled(5)
def test_an_attribute_that_a_backward_sets_on_a_weight(is_cleared, keeps_gradient, reentrant):
    class Marks(Block):
        def extra(self, h):
            return Marking.apply(h, self.up.bias, keeps_gradient)

    def script(model, step):
        weights = [layer.up.bias for layer in model.layers]
        for weight in weights if is_cleared else ():
            weight.mark = None
        return plain_step(model, step), [weight.mark for weight in weights]

    assert_same_bits(Tower(Marks, reentrant=reentrant), script, steps=7)


@with_and_without_checkpoints
@pytest.mark.parametrize("in_backward", [False, True])
def test_made_up_gradients_enter_no_shared_statistic(in_backward, reentrant):
    class Measure(torch.autograd.Function):
        energy = torch.zeros((), device=DEVICE)

        @staticmethod
        def forward(ctx, h):
            if not in_backward:
                Measure.energy.add_(h.norm())
            return h.clone()

        @staticmethod
        def backward(ctx, gradient):
            if in_backward:
                Measure.energy.add_(gradient.norm())
            return gradient

    class Measured(Block):
        def extra(self, h):
            return Measure.apply(h)

    def script(model, step):
        Measure.energy.zero_()
        return plain_step(model, step), Measure.energy.clone()

    assert all(reasons(assert_same_bits(Tower(Measured, reentrant=reentrant), script)))


@in_every_mode
@pytest.mark.parametrize("kind", ["number", "tensor", "new tensor"])
@pytest.mark.sampled(2)
def test_a_scale_that_is_set_between_the_forward_and_the_backward(kind, reentrant):
    """As a mixture's auxiliary loss is scaled in Megatron."""

    class Auxiliary(torch.autograd.Function):
        scale = 1.0 if kind == "number" else torch.ones((), device=DEVICE)

        @staticmethod
        def forward(ctx, h, loss):
            return h.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient, gradient.new_ones(()) * Auxiliary.scale

    class Balanced(Block):
        def extra(self, h):
            return Auxiliary.apply(h, h.square().mean())

    def set_scale(value):
        if kind == "tensor":
            Auxiliary.scale.fill_(value)
        else:
            Auxiliary.scale = value if kind == "number" else torch.full((), value, device=DEVICE)

    def script(model, step):
        loss = model(inputs())
        if step in (0, 4):
            set_scale(0.25 if step else 1.0)
        return finish(model, loss)

    assert_replayed(assert_same_bits(Tower(Balanced, reentrant=reentrant), script, steps=12))


@contextlib.contextmanager
def setting(owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


matmul = torch.backends.cuda.matmul
FLAGS = {
    "tf32": lambda: setting(matmul, "allow_tf32", True),
    "bf16 sums": lambda: setting(matmul, "allow_bf16_reduced_precision_reduction", False),
    "fp16 sums": lambda: setting(matmul, "allow_fp16_reduced_precision_reduction", False),
}


@pytest.mark.sampled(4)
@in_every_mode
@pytest.mark.parametrize("flag", FLAGS)
def test_a_flag_that_is_set_between_the_forward_and_the_backward(flag, reentrant):
    def script(model, step):
        loss = model(inputs(64))
        with FLAGS[flag]() if step == 3 else contextlib.nullcontext():
            result = finish(model, loss)
        if step == 3 and replays(model):
            assert_refused(model, ReplayReason.EAGER_BACKWARD)
        return result

    assert_replayed(assert_same_bits(Tower(reentrant=reentrant), script, steps=6))


@with_and_without_checkpoints
def test_another_priority_among_attentions_kernels(reentrant):
    backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

    def script(model, step):
        with sdpa_kernel(backends if step < 3 else backends[::-1], set_priority=True):
            result = training("llama")(model, 0)
        if step == 3 and replays(model):
            assert_refused(model, ReplayReason.NEW_SHAPE)
        return result

    assert_replayed(assert_same_bits(build("llama", reentrant), script, steps=6))


class Steered(Block):
    def extra(self, h):
        return h * STRENGTH.get()


@contextlib.contextmanager
def strength(value):
    token = STRENGTH.set(value)
    try:
        yield
    finally:
        STRENGTH.reset(token)


@in_every_mode
def test_a_context_variable_takes_effect_at_once(reentrant):
    def script(model, step):
        with strength(1.0 if step < 4 else 0.5), torch.autograd.set_multithreading_enabled(False):
            return plain_step(model, step)

    assert_replayed(assert_same_bits(Tower(Steered, reentrant=reentrant), script, steps=7))


@in_every_mode
def test_a_context_variable_that_is_set_in_the_forward_alone(reentrant):
    def script(model, step):
        with strength(0.5):
            loss = model(inputs())
        loss.backward(retain_graph=True)
        return finish(model, loss)

    model = assert_same_bits(Tower(Steered, reentrant=reentrant), script, steps=3)
    # Only a checkpoint's backward reads the variable again.
    assert (str(ReplayReason.EAGER_BACKWARD("")) in reasons(model)[-1]) == (reentrant is not None)


@pytest.mark.sampled(4)
@in_every_mode
@pytest.mark.parametrize("what", ["attribute", "data", "mode"])
def test_a_block_that_is_changed_before_its_backward(what, reentrant):
    def script(model, step):
        loss, layer = model(inputs()), model.layers[1]
        if step == 3 and what == "attribute":
            layer.norm.eps = 0.5
        if step == 3 and what == "data":
            layer.up.weight.data = torch.randn_like(layer.up.weight)
        if step == 3 and what == "mode":
            layer.up.eval()
        return finish(model, loss)

    assert_replayed(assert_same_bits(Tower(reentrant=reentrant), script, steps=8))


def test_a_weight_that_is_updated_before_the_backward_raises_as_usual():
    for replay in (False, True):
        model = trained(normswap.patch(Tower(reentrant=None), replay=replay))
        loss = model(inputs())
        with torch.no_grad():
            model.layers[1].up.weight.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    assert_replayed(model)


@pytest.mark.parametrize("asks", [torch.autograd.grad, lambda y, x: y.backward(inputs=x)])
def test_reentrant_checkpoints_still_refuse_a_partial_backward(asks):
    for replay in (False, True):
        model = trained(normswap.patch(Tower(reentrant=True), replay=replay))
        x = inputs().requires_grad_()
        with pytest.raises(RuntimeError, match="use_reentrant=True"):
            asks(model(x), x)
        assert not models.gradients(model)
    assert_replayed(model)


@in_every_mode
@pytest.mark.parametrize("sets_to_none", [True, False])
def test_accumulation_with_an_evaluation_in_between(sets_to_none, reentrant):
    """A `.grad` that lay in a graph's memory would be doubled by the next micro-batch."""

    def script(model, step):
        for length in (8, 6, 8):
            model(inputs(length)).backward()
            with torch.no_grad():
                evaluated = model.eval()(inputs(12))
            model.train()
        gradients = copy.deepcopy(models.gradients(model))
        model.zero_grad(sets_to_none)
        return gradients, evaluated

    assert_replayed(assert_same_bits(Tower(reentrant=reentrant), script, steps=4))


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 0)])
@with_and_without_checkpoints
def test_forwards_whose_backwards_come_in_any_order_or_never(order, reentrant):
    def script(model, step):
        losses = [model(inputs(length)) for length in (8, 6, 8)]
        for index in order:
            losses[index].backward()
        del losses
        return plain_step(model, step)

    assert_replayed(assert_same_bits(Tower(reentrant=reentrant), script, steps=4))


def test_a_backward_that_comes_after_its_pool_was_given_up(monkeypatch):
    monkeypatch.setattr(pooling, "_IDLE_PASSES", 2)

    def script(model, step):
        loss = trained(model)(inputs())
        for _ in range(6):
            model(inputs()).backward()
        return finish(model, loss)

    assert_replayed(assert_same_bits(Tower(reentrant=None), script, steps=1))


@in_every_mode
@pytest.mark.parametrize("forward_between", [False, True])
def test_a_graph_that_is_retained_for_a_second_backward(forward_between, reentrant):
    def script(model, step):
        loss = trained(model, steps=4)(inputs())
        if replays(model):
            assert_replayed(model)
        loss.backward(retain_graph=True)
        if forward_between:
            model(inputs()).backward()
        return finish(model, 3 * loss)

    assert_same_bits(Tower(reentrant=reentrant), script, steps=1)


@in_every_mode
def test_the_backward_has_the_forwards_dropout_mask(reentrant):
    class Drops(Block):
        def forward(self, x):
            return self.drop(x)

    class Bare(Tower):
        def forward(self, x):
            return functools.reduce(lambda x, layer: layer(x), self.layers, x)

    model, masks = normswap.patch(Bare(Drops, reentrant=reentrant), replay=True), []
    for _ in range(5):
        y = model(x := inputs().requires_grad_())
        y.backward(torch.rand_like(y) + 1)
        assert x.grad.bool().equal(y.bool())
        masks.append(y.bool())
    assert not masks[-1].equal(masks[-2])
    assert_replayed(model)


def test_a_recomputation_with_updated_weights_raises():
    model = trained(normswap.patch(Tower(Bare, reentrant=None), replay=True))
    for _ in range(3):
        with autocast():
            loss = model(inputs())
        loss.backward()
    with autocast():
        loss = model(inputs())
    finish(model, loss, retain_graph=True)
    with pytest.raises(RuntimeError, match="modified in place after its forward"), autocast():
        loss.backward()


def test_an_update_between_a_forward_and_its_second_backward_under_autocast(replayed):
    """Autograd has saved the casts, so the old loss still gets the old weights' gradients."""

    def script(model, step):
        with autocast():
            old = model(inputs())
        if step < 4:
            return finish(model, old)
        finish(model, old, retain_graph=True)
        with autocast():
            new = model(inputs())
        return finish(model, old, retain_graph=True), finish(model, new), finish(model, old)

    assert_same_bits(Tower(Bare, reentrant=None), script)
    assert replayed


@pytest.mark.parametrize(("reentrant", "is_in_loss"), [(None, False), (False, False), (None, True)])
@pytest.mark.parametrize("way", ["retain_grad", "hook", "grad"])
def test_the_gradient_of_an_attention_map(way, reentrant, is_in_loss):
    """As in attention attribution. The block's other output is computed from the map."""

    def script(model, step):
        ids, seen = tokens(), []
        output = model(ids, labels=ids, output_attentions=True, use_cache=False)
        weights = output.attentions[0]
        loss = output.loss + 0.1 * weights.square().mean() if is_in_loss else output.loss
        if way == "retain_grad":
            weights.retain_grad()
        elif way == "hook":
            weights.register_hook(lambda gradient: seen.append(gradient.clone()))
        else:
            seen += torch.autograd.grad(loss, weights, retain_graph=True)
        return finish(model, loss), seen, weights.grad if way == "retain_grad" else None

    model = assert_same_bits(checkpointed(llama(), reentrant), script)
    assert_refused(model, ReplayReason.INNER_RESULT)
