"""The one launch that copies a graph's tensors, on odd ones."""

import io
import random
import threading

import pytest
import torch
from torch import nn

from normswap.replay.tensors import Buffers
from normswap.runtime import copying
from normswap.spec import Kernel
from tests.replay.support import (
    WIDTH,
    Block,
    Tower,
    assert_replayed,
    assert_same_bits,
    autocast,
    checkpointed,
    finish,
    in_every_mode,
    inputs,
    llama,
    tokens,
    trained,
    with_and_without_checkpoints,
)
from tests.support import DEVICE, needs_gpu


@pytest.fixture
def joint(monkeypatch):
    """Gets the number of tensors of each joint copy that runs."""
    counts, copier = [], copying.copier

    def counting(likes, kernel):
        kernel = Kernel.TRITON if DEVICE == "cpu" and kernel is Kernel.AUTO else kernel
        if (found := copier(likes, kernel)) is copying.one_by_one:
            return found
        return lambda targets, sources: counts.append(len(targets)) or found(targets, sources)

    monkeypatch.setattr(copying, "copier", counting)
    return counts


DTYPES = [torch.bool, torch.uint8, torch.int16, torch.float8_e4m3fn, torch.half, torch.float64]


def any_layout(draw, dtype):
    shape = [draw.choice([1, 2, 3, 7, 16, 33]) for _ in range(draw.randrange(4))]
    room = torch.Size(shape).numel() * dtype.itemsize
    t = torch.randint(256, (room,), dtype=torch.uint8, device=DEVICE).view(dtype).view(shape)
    t = t.permute(draw.sample(range(t.ndim), t.ndim))
    return draw.choice([t, t[None].expand(3, *t.shape), t[::2] if t.ndim else t])


def raw(t):
    return t.view({1: torch.uint8, 2: torch.int16, 8: torch.int64}[t.itemsize])


@needs_gpu
@pytest.mark.parametrize("count", [2, 5, 32, 65])
def test_buffers_of_any_layout_on_a_side_stream_of_a_new_thread(count):
    draw, done = random.Random(count), []

    def work():
        stream = torch.cuda.Stream() if DEVICE == "cuda" else None
        for _ in range(20 if stream else 1):
            with torch.cuda.stream(stream):
                if stream:
                    torch.cuda._sleep(10**7)
                sources = [any_layout(draw, dtype) for dtype in draw.choices(DTYPES, k=count)]
                room = [t.new_empty_strided(t.shape, t.stride()) for t in sources]
                buffers = Buffers(room, Kernel.TRITON)
                assert buffers._copy is not copying.one_by_one
                buffers.load(sources)
                assert all(map(torch.equal, map(raw, buffers.clone()), map(raw, sources)))
        done.append(True)

    (thread := threading.Thread(target=work)).start()
    thread.join()
    assert done


class ManyWeights(Block):
    """With its own six, 65 gradients of every size and dtype, and one more for its input."""

    def __init__(self, index):
        super().__init__(index)
        dtypes = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
        shapes = [(), (1,), (3,), (7, 5), (8191,), (4097,), (2, 3, 1)]
        self.extras = nn.ParameterList(
            torch.randn(shapes[i % 7], dtype=dtypes[i % 4]) for i in range(58)
        )

    def extra(self, h):
        return h * (1 + sum(p.sin().mean().float() for p in self.extras) / 50)


@needs_gpu
@in_every_mode
def test_more_weights_than_one_launch_takes(reentrant, joint):
    assert_replayed(assert_same_bits(Tower(ManyWeights, 2, reentrant), steps=4))
    assert max(joint) > 64


class OddGradients(Block):
    """Autograd gives these an expanded, a transposed and, in a `cat`, a misaligned gradient."""

    def __init__(self, index):
        super().__init__(index)
        self.summed, self.turned = nn.Parameter(torch.randn(5, 3)), nn.Parameter(torch.randn(3, 5))
        self.left, self.right = nn.Parameter(torch.randn(3)), nn.Parameter(torch.randn(61))
        self.empty = nn.Parameter(torch.zeros(0))

    def extra(self, h):
        h = h + self.summed.sum() + self.turned.T.contiguous().square().mean()
        if self.index == 1:
            h = h * torch.cat([self.left, self.right])
        return h + self.empty.sum() if self.index == 2 else h


@needs_gpu
@with_and_without_checkpoints
def test_gradients_that_are_expanded_transposed_misaligned_or_empty(reentrant, joint):
    assert_replayed(assert_same_bits(Tower(OddGradients, 3, reentrant)))
    assert joint


class OddTensors(Block):
    def forward(self, x, mask, index, turned, wide, scalar, gaps):
        h = super().forward(x) * mask[..., None] + index.float().mean() + turned.float().sum(0)
        h = h * wide.float() + scalar.float() + gaps.sum()
        return h + 1, h.mT.half() * 2, h.double().sum(), h[..., :3] > 0, h.argmax(-1)


class OddTower(Tower):
    def forward(self, x, *others):
        x, results = self.stem(x), []
        for layer in self.layers:
            x, *rest = layer(x, *others)
            results += rest
        return x, results


def odd_inputs(length):
    return (
        inputs(length),
        torch.rand(2, length, device=DEVICE) > 0.3,
        torch.randint(9, (length,), dtype=torch.int16, device=DEVICE),
        torch.randn(WIDTH, 3, device=DEVICE).to(torch.float8_e4m3fn).T,
        torch.randn(WIDTH, device=DEVICE).bfloat16().expand(2, length, WIDTH),
        torch.randn((), dtype=torch.float64, device=DEVICE),
        torch.randn(5, 9, device=DEVICE)[:, :3],
    )


@needs_gpu
@with_and_without_checkpoints
def test_odd_inputs_and_outputs_at_two_lengths(reentrant, joint):
    def script(model, step):
        x, results = model(*odd_inputs([7, 129][step % 2]))
        losses = [t.float().sin().mean() * 1e-3 for t in (x, *results) if t.requires_grad]
        return finish(model, sum(losses)), [t.detach() for t in results]

    assert_replayed(assert_same_bits(OddTower(OddTensors, 2, reentrant), script, 7))
    assert {5, 7} <= set(joint)


class TwoOutputs(Block):
    def forward(self, x):
        return (h := super().forward(x)) + 1, h.tanh()


def shifted(gradient):
    room = gradient.new_empty(gradient.numel() + 1)
    return room[1:].view_as(gradient).copy_(gradient)


UPSTREAM = {
    "misaligned": shifted,
    "expanded": lambda gradient: gradient.mean().expand_as(gradient),
    "transposed": lambda gradient: gradient.mT.contiguous().mT,
    "negative": torch._neg_view,
}


@needs_gpu
@with_and_without_checkpoints
@pytest.mark.parametrize("name", UPSTREAM)
def test_an_upstream_gradient_that_turns_odd(name, reentrant, joint):
    def script(model, step):
        x, results = model(inputs())
        if step in (3, 5):
            results[-1].register_hook(UPSTREAM[name])
        return finish(model, sum(t.square().mean() for t in (x, *results)))

    assert_same_bits(OddTower(TwoOutputs, 2, reentrant), script, 7)
    assert joint


@needs_gpu
@with_and_without_checkpoints
def test_a_backward_from_a_side_stream_of_another_thread(reentrant, joint):
    def script(model, step):
        loss, results = model(inputs()), []

        def work():
            stream = torch.cuda.Stream() if DEVICE == "cuda" else None
            if stream:
                stream.wait_stream(torch.cuda.default_stream())
            with torch.cuda.stream(stream):
                loss.backward()
                results.extend(p.grad.clone() for p in model.parameters())
            if stream:
                stream.synchronize()

        (thread := threading.Thread(target=work)).start()
        thread.join()
        assert results
        model.zero_grad()
        return results

    assert_replayed(assert_same_bits(Tower(Block, 2, reentrant), script))
    assert joint


@needs_gpu
@pytest.mark.parametrize("kernel", ["pytorch", "auto"])
def test_a_pickle_keeps_its_way_of_copying(kernel, joint):
    def reloaded(model):
        torch.save(trained(model), file := io.BytesIO())
        joint.clear()
        made.append(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
        return made[-1]

    made = []
    assert_same_bits(Tower(Block, 2), prepare=reloaded, kernel=kernel)
    assert_replayed(made[-1])
    assert bool(joint) == (kernel == "auto")


@needs_gpu
@with_and_without_checkpoints
def test_dora_with_two_active_adapters_under_autocast(reentrant, joint):
    import peft

    options = {"r": 3, "target_modules": "all-linear", "init_lora_weights": False}
    model = peft.get_peft_model(checkpointed(llama(), reentrant), peft.LoraConfig(**options))
    model.add_adapter("second", peft.LoraConfig(use_dora=True, **options))
    model.base_model.set_adapter(["default", "second"])

    def script(model, step):
        ids = tokens(13)
        with autocast():
            loss = model(ids, labels=ids, use_cache=False).loss
        return finish(model, loss)

    assert_replayed(assert_same_bits(model.train(), script, steps=4))
    assert DEVICE == "cpu" or max(joint) > 32
