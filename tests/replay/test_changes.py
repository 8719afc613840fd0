"""What a user may do between and during steps, and what becomes of the model and its memory."""

import contextlib
import copy
import functools
import gc
import pickle
import random
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import normswap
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
    inputs,
    plain_step,
    reasons,
)
from tests.support import DEVICE, needs_gpu


def trained(model, steps=3):
    for step in range(steps):
        plain_step(model, step)
    return model


def replace_weight(model):
    model.layers[1].up.weight = nn.Parameter(torch.randn_like(model.layers[1].up.weight))


def replace_data(model):
    weight = model.layers[1].up.weight
    weight.data = torch.randn_like(weight)


def checkpoint_anew(model):
    for layer in model.layers:
        layer._gradient_checkpointing_func = functools.partial(checkpoint, use_reentrant=True)


@pytest.mark.parametrize(
    ("change", "replayed"),
    [
        (replace_weight, [0, 1, 2]),
        (replace_data, [0, 1, 2]),
        (checkpoint_anew, [0, 1, 2]),
        (lambda model: setattr(model.layers[1].drop, "p", 0.5), [0, 2]),
        (lambda model: setattr(model.layers[1].norm, "eps", 0.5), [0, 2]),
        (lambda model: setattr(model.layers[1], "drop", nn.Identity()), [0, 2]),
        (lambda model: model.layers[1].drop.eval(), [0, 2]),
        (lambda model: model.layers[1].up.requires_grad_(False), [0, 2]),
        (lambda model: model.stem.requires_grad_(False), [1, 2]),
        (lambda model: model.layers.pop(0), [0, 1]),
    ],
)
def test_a_change_takes_effect_at_once(change, replayed):
    def script(model, step):
        if step == 3:
            change(model)
        return plain_step(model, step)

    found = reasons(assert_same_bits(Tower(), script, steps=6))
    assert [index for index, reason in enumerate(found) if not reason] == replayed


def test_autocast_turned_on_and_off():
    def script(model, step):
        with autocast(3 <= step < 6):
            loss = model(inputs())
        return finish(model, loss)

    assert_replayed(assert_same_bits(Tower(), script, steps=9))


@pytest.mark.parametrize("reentrant", [False, True])
def test_accumulation_with_two_forwards_before_each_backward(reentrant):
    def script(model, step):
        (model(inputs()) + model(inputs())).backward()
        return finish(model, model(inputs(8 + step)) - model(inputs()))

    assert_replayed(assert_same_bits(Tower(reentrant=reentrant), script, steps=2))


def test_two_forwards_that_share_autocasts_cache_are_refused():
    def script(model, step):
        with autocast():
            loss = model(inputs()) - model(inputs())
        return finish(model, loss)

    assert_refused(assert_same_bits(Tower(), script), "SHARED_CAST")


def test_blocks_that_share_a_weight_under_autocast_are_refused():
    def script(model, step):
        with autocast():
            loss = model(inputs())
        return finish(model, loss)

    model = Tower()
    for layer in model.layers:
        layer.up = model.layers[0].up
    assert_refused(assert_same_bits(model, script), "SHARED_CAST")


def test_gradient_hooks_and_partial_and_repeated_backwards():
    def script(model, step):
        seen, weight = [], model.layers[1].up.weight
        with weight.register_hook(lambda gradient: seen.append(gradient.clone())):
            loss = model(inputs())
            partial = torch.autograd.grad(loss, weight, retain_graph=True)
            return partial, finish(model, loss), seen

    assert_replayed(assert_same_bits(Tower(), script))


def test_a_second_derivative():
    def script(model, step):
        x = inputs().requires_grad_()
        (slope,) = torch.autograd.grad(model(x), x, create_graph=True)
        return slope.detach(), torch.autograd.grad(slope.square().sum(), x)

    model = Tower()
    results = []
    for replay in (False, True):
        patched = normswap.patch(copy.deepcopy(model), replay=replay)
        torch.manual_seed(0)
        results.append([script(patched, step) for step in range(4)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-9)
    assert_refused(patched, ReplayReason.EAGER_BACKWARD)


def test_a_gradient_of_another_layout_is_recomputed():
    class Summing(Tower):
        def forward(self, x):
            x = self.stem(x)
            for layer in self.layers:
                x = layer(x)
            return x.sum()

    assert "another layout" in reasons(assert_same_bits(Summing()))[-1]


def test_outputs_and_gradients_lie_outside_the_graphs():
    kept = []

    class Keeping(Tower):
        def forward(self, x):
            x = self.stem(x)
            for layer in self.layers:
                x = layer(x)
                kept.append((x.detach(), x.detach().clone()))
                x.register_hook(lambda gradient: kept.append((gradient, gradient.clone())))
            return x.square().mean()

    assert_replayed(trained(normswap.patch(Keeping(), replay=True), steps=5))
    assert all(tensor.equal(then) for tensor, then in kept)


def test_an_input_that_is_changed_in_place_raises_as_usual():
    class Overwriting(Tower):
        def forward(self, x, overwrites=False):
            first = x = self.stem(x)
            for layer in self.layers:
                x = layer(x)
            first.mul_(2) if overwrites else None
            return x.square().mean()

    model = trained(normswap.patch(Overwriting(), replay=True))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        model(inputs(), overwrites=True).backward()
    assert_replayed(model)


def test_expanded_and_strided_arguments():
    class Masked(Block):
        def extra(self, h, mask):
            return h * mask

    def script(model, step):
        mask = torch.randn(2, 1, 4 * WIDTH, device=DEVICE)[..., ::2].expand(2, 8, -1)
        return finish(model, model(inputs(), mask=mask))

    assert_replayed(assert_same_bits(Tower(Masked), script))


@pytest.mark.parametrize(
    ("context", "reason"),
    [
        (lambda: FlopCounterMode(display=False), Reason.MODE),
        (torch.autograd.graph.save_on_cpu, ReplayReason.NESTED),
    ],
)
def test_what_must_see_each_operator_or_saved_tensor_does(context, reason):
    def script(model, step):
        with context() if step == 3 else contextlib.nullcontext():
            return plain_step(model, step)

    model = assert_same_bits(Tower(), script, steps=4)
    assert all(reasons(model))
    assert_replayed(trained(model, steps=4))


def test_under_ddp(tmp_path):
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    backend = "nccl" if DEVICE == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)

    def script(model, step):
        with model.no_sync():
            model(inputs()).backward()
        return plain_step(model, step)

    try:
        assert_replayed(assert_same_bits(Tower(), script, 3, nn.parallel.DistributedDataParallel))
    finally:
        torch.distributed.destroy_process_group()


def test_one_capture_serves_all_siblings(monkeypatch):
    model, captures = trained(normswap.patch(Tower(depth=6), replay=True)), []
    original = capture.Pool.capture
    monkeypatch.setattr(capture.Pool, "capture", lambda *a: captures.append(1) or original(*a))
    assert_replayed(trained(model, steps=1))
    assert len(captures) == 2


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
        ("layers.1", None, "NOT_CHECKPOINTED"),
        ("layers.2", None, "excluded by 'layers.2'"),
    ]
    assert reasons(trained(model, steps=1))[0] == str(ReplayReason.WARMING_UP)
    assert reasons(trained(model))[0] == "NO_SIBLING"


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


def test_unpatch_and_a_patch_without_replay_leave_nothing():
    model = Tower()
    before = snapshot(model)
    assert_replayed(trained(normswap.patch(model, replay=True)))
    assert snapshot(normswap.unpatch(model)) == before
    normswap.patch(normswap.patch(model, replay=True), unpad=False)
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


def test_a_loss_that_is_kept_keeps_no_graph(monkeypatch):
    model, made = trained(normswap.patch(Tower(), replay=True)), weakref.WeakSet()
    replay = graphs.Graphs.replay
    monkeypatch.setattr(graphs.Graphs, "replay", lambda g, *a: made.add(g) or replay(g, *a))
    gc.disable()
    try:
        loss = model(inputs())
        assert len(made) == 1
        loss.backward()
        assert not made
    finally:
        gc.enable()


@needs_gpu
def test_memory_is_level_over_new_shapes_and_unpatch_frees_it():
    def pooled():
        segments = torch.cuda.memory_snapshot()
        return sum(s["total_size"] for s in segments if tuple(s["segment_pool_id"]) != (0, 0))

    gc.collect()
    torch.cuda.empty_cache()
    before, model, sizes = pooled(), normswap.patch(Tower(), replay=True), []
    for length in [16000] * 3 + random.Random(0).sample(range(9000, 16000), 60):
        model(inputs(length)).backward()
        sizes.append(pooled())
    assert_replayed(model)
    assert before < sizes[-1] <= 1.1 * sizes[30]
    normswap.unpatch(model)
    assert pooled() <= before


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
