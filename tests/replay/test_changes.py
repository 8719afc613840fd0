"""What a user may do between and during steps, and what becomes of the model and its memory."""

import contextlib
import copy
import functools
import gc
import pickle
import types
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import normswap
from normswap.blocks.following import no_collections
from normswap.reasons import Reason
from normswap.replay import capture, graphs
from normswap.replay.reasons import ReplayReason
from tests.replay.support import (
    WIDTH,
    Block,
    Tower,
    assert_refused,
    assert_replayed,
    assert_same_bits,
    autocast,
    finish,
    in_every_mode,
    inputs,
    plain_step,
    reasons,
    trained,
    with_and_without_checkpoints,
)
from tests.support import DEVICE


def replace_weight(model):
    model.layers[1].up.weight = nn.Parameter(torch.randn_like(model.layers[1].up.weight))


def replace_data(model):
    weight = model.layers[1].up.weight
    weight.data = torch.randn_like(weight)


def checkpoint_anew(model):
    for layer in model.layers:
        layer.gradient_checkpointing = True
        layer._gradient_checkpointing_func = functools.partial(checkpoint, use_reentrant=True)


def stop_checkpointing(model):
    model.layers[1].gradient_checkpointing = False


def move_away_and_back(model):
    """As Lightning does between two fits. Other tensors take the memory that was freed."""
    model.to("cpu", torch.float64)
    model.squatters = [torch.full(p.shape, torch.nan, device=DEVICE) for p in model.parameters()]
    model.to(DEVICE, torch.float32)


def free_and_refill(model):
    """As FSDP and offloading do: the storage stays, and its memory moves."""
    weight = model.layers[1].up.weight
    values, storage = weight.detach().clone(), weight.untyped_storage()
    storage.resize_(0)
    model.squatter = torch.full_like(values, torch.nan)
    storage.resize_(values.nbytes)
    weight.data.copy_(values + 1)


def transpose_in_memory(model):
    weight = model.layers[1].up.weight
    weight.data = weight.data.view(weight.shape[::-1]).T


def load_by_assignment(model):
    model.load_state_dict({k: v + 1 for k, v in model.state_dict().items()}, assign=True)


CHANGES = {
    "weight": replace_weight,
    "data": replace_data,
    "moved": move_away_and_back,
    "refilled": free_and_refill,
    "strides": transpose_in_memory,
    "assigned": load_by_assignment,
    "checkpoint": checkpoint_anew,
    "no checkpoint": stop_checkpointing,
    "dropout": lambda model: setattr(model.layers[1].drop, "p", 0.5),
    "eps": lambda model: setattr(model.layers[1].norm, "eps", 0.5),
    "child": lambda model: setattr(model.layers[1], "drop", nn.Identity()),
    "eval": lambda model: model.layers[1].drop.eval(),
    "frozen": lambda model: model.layers[1].up.requires_grad_(False),
    "frozen input": lambda model: model.stem.requires_grad_(False),
    "fewer blocks": lambda model: model.layers.pop(0),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("change", CHANGES)
@with_and_without_checkpoints
def test_a_change_takes_effect_at_once(change, reentrant):
    def script(model, step):
        if step == 3:
            CHANGES[change](model)
        return plain_step(model, step)

    assert_replayed(assert_same_bits(Tower(reentrant=reentrant), script, steps=7))


@in_every_mode
def test_autocast_turned_on_and_off(reentrant):
    def script(model, step):
        with autocast(3 <= step < 6):
            loss = model(inputs())
        return finish(model, loss)

    assert_replayed(assert_same_bits(Tower(reentrant=reentrant), script, steps=9))


@in_every_mode
def test_accumulation_with_two_forwards_before_each_backward(reentrant):
    def script(model, step):
        (model(inputs()) + model(inputs())).backward()
        return finish(model, model(inputs(8 + step % 2)) - model(inputs()))

    model = assert_same_bits(Tower(reentrant=reentrant), script, steps=4)
    assert reasons(model) == [str(ReplayReason.PENDING) * (reentrant is None)] * 3


def shared_casts(model, loss_of):
    """A graph casts afresh. So it is exact without autocast's cache, and rounds otherwise with it."""

    def script(model, step, caches=False):
        with torch.autocast(DEVICE, torch.bfloat16, cache_enabled=caches):
            loss = loss_of(model)
        return finish(model, loss)

    results = []
    for replay in (False, True):
        patched = normswap.patch(copy.deepcopy(model), replay=replay)
        for step in range(4):
            patched.load_state_dict(model.state_dict())
            torch.manual_seed(step)
            result = script(patched, step, caches=True)
        results.append(result)
    usual, replayed = results
    assert replayed["loss"].equal(usual["loss"])
    for name, gradient in usual["gradients"].items():
        error = (replayed["gradients"][name] - gradient).norm()
        assert error <= 2 * torch.finfo(torch.bfloat16).eps * gradient.norm(), name
    return assert_same_bits(model, script)


def test_two_forwards_that_share_autocasts_cache():
    assert_replayed(shared_casts(Tower(), lambda model: model(inputs()) + model(inputs())))


@with_and_without_checkpoints
def test_blocks_that_share_a_weight_under_autocast(reentrant):
    model = Tower(reentrant=reentrant)
    for layer in model.layers:
        layer.up = model.layers[0].up
    assert_replayed(shared_casts(model, lambda model: model(inputs())))


@with_and_without_checkpoints
def test_gradient_hooks_and_partial_and_repeated_backwards(reentrant):
    def script(model, step):
        seen, weight = [], model.layers[1].up.weight
        with weight.register_hook(lambda gradient: seen.append(gradient.clone())):
            loss = model(inputs())
            partial = torch.autograd.grad(loss, weight, retain_graph=True)
            return partial, finish(model, loss), seen

    assert_replayed(assert_same_bits(Tower(reentrant=reentrant), script))


@with_and_without_checkpoints
def test_a_second_derivative(reentrant):
    def script(model, step):
        x = inputs().requires_grad_()
        (slope,) = torch.autograd.grad(model(x), x, create_graph=True)
        return slope.detach(), torch.autograd.grad(slope.square().sum(), x)

    model = Tower(reentrant=reentrant)
    results = []
    for replay in (False, True):
        patched = normswap.patch(copy.deepcopy(model), replay=replay)
        torch.manual_seed(0)
        results.append([script(patched, step) for step in range(4)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-9)
    assert_refused(patched, ReplayReason.EAGER_BACKWARD)


@with_and_without_checkpoints
def test_outputs_and_gradients_lie_outside_the_graphs(reentrant):
    kept = []

    class Keeping(Tower):
        def forward(self, x):
            x = self.stem(x)
            for layer in self.layers:
                x = layer(x)
                kept.append((x.detach(), x.detach().clone()))
                x.register_hook(lambda gradient: kept.append((gradient, gradient.clone())))
            return x.square().mean()

    assert_replayed(trained(normswap.patch(Keeping(reentrant=reentrant), replay=True), steps=5))
    assert all(tensor.equal(then) for tensor, then in kept)


@with_and_without_checkpoints
def test_an_input_that_is_changed_in_place_raises_as_usual(reentrant):
    class Overwriting(Tower):
        def forward(self, x, overwrites=False):
            first = x = self.stem(x)
            for layer in self.layers:
                x = layer(x)
            first.mul_(2) if overwrites else None
            return x.square().mean()

    model = trained(normswap.patch(Overwriting(reentrant=reentrant), replay=True))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        model(inputs(), overwrites=True).backward()
    assert_replayed(model)


@with_and_without_checkpoints
def test_expanded_and_strided_arguments(reentrant):
    class Masked(Block):
        def extra(self, h, mask):
            return h * mask

    def script(model, step):
        mask = torch.randn(2, 1, 4 * WIDTH, device=DEVICE)[..., ::2].expand(2, 8, -1)
        return finish(model, model(inputs(), mask=mask))

    assert_replayed(assert_same_bits(Tower(Masked, reentrant=reentrant), script))


@with_and_without_checkpoints
@pytest.mark.parametrize(
    ("context", "reason"),
    [
        (lambda: FlopCounterMode(display=False), Reason.MODE),
        (torch.autograd.graph.save_on_cpu, ReplayReason.NESTED),
    ],
)
def test_what_must_see_each_operator_or_saved_tensor_does(context, reason, reentrant):
    def script(model, step):
        with context() if step == 3 else contextlib.nullcontext():
            return plain_step(model, step)

    model = assert_same_bits(Tower(reentrant=reentrant), script, steps=4)
    assert_refused(model, reason)
    assert_replayed(trained(model, steps=4))


@pytest.mark.sampled(5)
@with_and_without_checkpoints
@pytest.mark.parametrize("holder", ["block", "class", "config"])
def test_a_flag_that_changes_at_step_100(holder, reentrant):
    class Switched(Block):
        is_on = False

        def extra(self, h):
            return h.relu() if self.is_on or self.config.is_on else h

    def script(model, step):
        layer = model.layers[1]
        if step in (0, 100):
            owner = {"block": layer, "class": Switched, "config": layer.config}[holder]
            owner.is_on = step == 100
        return plain_step(model, step)

    model, config = Tower(Switched, 2, reentrant), types.SimpleNamespace(is_on=False)
    for layer in model.layers:
        layer.config = config
    assert_replayed(assert_same_bits(model, script, steps=103))


@with_and_without_checkpoints
def test_graphs_are_kept_across_steps_and_shapes(reentrant, monkeypatch):
    model = trained(normswap.patch(Tower(reentrant=reentrant), replay=True))
    for length in (6, 6, 4, 4):
        finish(model, model(inputs(length)))
    monkeypatch.setattr(capture.Pool, "capture", None)
    for length in (8, 4, 6, 8):
        finish(model, model(inputs(length)))
        assert_replayed(model)


def test_the_report_before_the_first_replay():
    model = normswap.patch(Tower(), replay=True, exclude="layers.2")
    model.layers[1].gradient_checkpointing = False
    rows = [
        (e.name, e.backend, e.reason)
        for e in normswap.report(model).sites
        if e.computes == "replay"
    ]
    assert rows == [
        ("layers.0", None, ""),
        ("layers.1", None, ""),
        ("layers.2", None, "excluded by 'layers.2'"),
    ]
    assert reasons(trained(model, steps=1))[0] == str(ReplayReason.WARMING_UP)
    assert reasons(trained(model)) == ["", "", "excluded by 'layers.2'"]


def test_another_kind_of_checkpoint_is_left_alone():
    model = Tower()
    for layer in model.layers:
        layer._gradient_checkpointing_func.keywords["preserve_rng_state"] = False
    assert_refused(assert_same_bits(model), ReplayReason.OTHER_CHECKPOINT)


def test_on_a_cpu_it_does_nothing(monkeypatch):
    monkeypatch.undo()
    model = normswap.patch(Tower().cpu(), replay=True)
    for _ in range(3):
        model(inputs().cpu()).backward()
    assert_refused(model, Reason.NOT_CUDA)


def snapshot(model):
    return [
        {k: copy.copy(v) if isinstance(v, dict) else v for k, v in vars(m).items()}
        for m in model.modules()
    ]


@with_and_without_checkpoints
def test_unpatch_and_a_patch_without_replay_leave_nothing(reentrant):
    model = Tower(reentrant=reentrant)
    before = snapshot(model)
    assert_replayed(trained(normswap.patch(model, replay=True)))
    assert snapshot(normswap.unpatch(model)) == before
    normswap.patch(normswap.patch(model, replay=True), replay=False, unpad=False)
    assert not model._forward_pre_hooks and not model._forward_hooks


def test_a_failed_patch_adds_nothing():
    model = Tower()
    before = snapshot(model)
    with pytest.raises(ValueError, match="strict"):
        normswap.patch(model, replay=True, strict=True, exclude="norm")
    assert snapshot(model) == before


def test_patching_again_costs_one_pass():
    model = trained(normswap.patch(Tower(), replay=True, kernel="pytorch"))
    assert_replayed(trained(normswap.patch(model, replay=True, kernel="pytorch"), steps=2))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_starts_afresh_and_replays(duplicate):
    model = trained(normswap.patch(Tower(), replay=True))
    assert b"normswap.replay." not in pickle.dumps(model)
    other = duplicate(model)
    assert reasons(trained(other, steps=1)) == [str(ReplayReason.WARMING_UP)] * 3
    assert_replayed(trained(other))
    results = []
    for each in (model, other):
        each.load_state_dict(model.state_dict())
        torch.manual_seed(0)
        results.append(each(inputs()))
    assert results[0].equal(results[1])


@with_and_without_checkpoints
def test_a_loss_that_is_kept_keeps_no_graph(reentrant, monkeypatch):
    model, used = (
        trained(normswap.patch(Tower(reentrant=reentrant), replay=True)),
        weakref.WeakSet(),
    )
    forward = graphs.Graphs.forward
    monkeypatch.setattr(graphs.Graphs, "forward", lambda g, *a: used.add(g) or forward(g, *a))
    with no_collections():
        loss = model(inputs())
        normswap.unpatch(model)
        assert len(used) == 3
        loss.backward()
        assert not used


def test_another_librarys_callback_for_garbage_collections_is_no_effect_of_a_block(monkeypatch):
    def count(phase, info):
        global COLLECTIONS
        COLLECTIONS += 1

    monkeypatch.setitem(globals(), "COLLECTIONS", 0)
    thresholds = gc.get_threshold()
    gc.callbacks.append(count)
    gc.set_threshold(50, 1000, 1000)
    try:
        assert_replayed(trained(normswap.patch(Tower(), replay=True)))
    finally:
        gc.callbacks.remove(count)
        gc.set_threshold(*thresholds)
    assert COLLECTIONS and gc.isenabled()
