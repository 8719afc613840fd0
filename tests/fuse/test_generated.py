import collections
import copy
import random

import pytest
import torch

import normswap
from tests.fuse import generator
from tests.support import DEVICE

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.sampled(4)
@pytest.mark.parametrize("first", range(0, 480, 60))
def test_generated_methods_compute_what_they_did(first, tmp_path):
    verdicts = [generator.judge(seed, tmp_path) for seed in range(first, first + 60)]
    assert not "\n".join(filter(None, [verdict.difference for verdict in verdicts]))
    totals = sum([verdict.counts for verdict in verdicts], collections.Counter())
    assert totals["fused"] >= 0.4 * totals["sites"]
    assert totals["whole"] >= 0.5 * len(verdicts)


@pytest.mark.skipif(DEVICE != "cpu", reason="the generated methods run on the GPU")
def test_on_a_cpu_plain_patch_changes_no_bit(tmp_path):
    for seed in range(120):
        draw, use = random.Random(seed), generator.USES[seed % len(generator.USES)]
        stock = generator.load(generator.source_of(draw), seed, tmp_path).Block(draw)
        inputs = [torch.randn(generator.SHAPE, requires_grad=True) for _ in range(2)]
        results = [
            generator.run(m, inputs, use) for m in (normswap.patch(copy.deepcopy(stock)), stock)
        ]
        assert not generator.difference(*results, tolerance=0), seed


WRITES = {
    "in place": "c.mul_(0.5)",
    "through a view": "c[0].neg_()",
    "through data": "c.data.mul_(0.5)",
    "new data": "c.data = c.data * 0.5",
    "by a module": "r = self.spoil(c)",
    "by a method": "self.poke()",
    "by a property": "self.poked",
    "in a branch": "if self.coin or True:;     c += 1",
}
MODES = {
    "no_grad": "with torch.no_grad():;     self.logged = t.sum()",
    "a switch": "torch.set_grad_enabled(False)",
}
WAITING = {
    "a sum": ("t = c + b", "d = self.rms(t.to(self.narrow))"),
    "a gated branch": ("t = self.gain * c", "d = self.layer(b + t)"),
    "an activation": ("t = torch.sigmoid(c)", "d = t * b"),
    "a norm before an activation": ("t = self.rms(c)", "d = F.silu(t)"),
    "a norm before a modulation": ("t = self.one_plus(c)", "d = t * (1 + b) + a"),
    "a norm before a rotation": ("t = self.rms(c)", "d = halves(t, self.cos, self.sin)"),
}


def judge_each_use(body, tmp_path):
    verdicts = [generator.judge(seed, tmp_path, body) for seed in range(len(generator.USES))]
    assert not "\n".join(filter(None, [verdict.difference for verdict in verdicts]))
    return sum([verdict.counts for verdict in verdicts], collections.Counter())


@pytest.mark.sampled(7)
@pytest.mark.parametrize("step", WAITING)
@pytest.mark.parametrize("between", [*WRITES, *MODES])
def test_a_step_runs_where_it_is_written(step, between, tmp_path):
    (first, second), gap = WAITING[step], {**WRITES, **MODES}[between]
    body = f"self.kept = c; {first}; {gap}; {second}; return d, c"
    assert judge_each_use(body, tmp_path)["raised"] < len(generator.USES)


@pytest.mark.sampled(5)
@pytest.mark.parametrize("step", WAITING)
@pytest.mark.parametrize("write", WRITES)
def test_a_later_write_does_not_reach_the_backward(step, write, tmp_path):
    first, second = WAITING[step]
    body = f"self.kept = c; {first}; {second}; {WRITES[write]}; return d, c"
    assert judge_each_use(body, tmp_path)["fused"]


@pytest.mark.sampled(3)
@pytest.mark.parametrize("write", [*WRITES.values(), "c.detach_()", "c.data = c.data.flip(0)"])
def test_a_linear_layer_reads_a_norms_output_as_it_is_by_then(write, tmp_path):
    body = f"self.kept = c = self.rms(a); d = self.first(c * 1); {write}; return d, self.second(c)"
    assert judge_each_use(body, tmp_path)["whole"]
