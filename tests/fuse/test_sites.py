"""Code that is nearly a site computes what it did, and the report says what ran."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import normswap
from normswap.cli.models import build_on_meta
from tests import blocks
from tests.blocks import RMS, Attention, Gated, halves, sites_on_triton, turn_halves
from tests.models import assert_same_step, batch, pair
from tests.support import DEVICE, evaluate, randn, randomize


def patched_pair(module):
    stock = randomize(module).to(DEVICE)
    holder = nn.Sequential(copy.deepcopy(stock), nn.LayerNorm(2))
    return normswap.patch(holder, kernel="triton")[0], stock


def assert_same(ours, stock, *inputs):
    cotangents = []
    results = [evaluate(module, inputs, cotangents) for module in (ours, stock)]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def rotate_only_the_first_tokens(x, cos, sin):
    return torch.cat([halves(x, cos, sin)[:, :, :20], x[:, :, 20:]], 2)


NEAR_ROTATIONS = {
    "no sign": (lambda x, cos, sin: x * cos + x.roll(16, -1) * sin, "roll"),
    "one sign": (
        lambda x, cos, sin: x * cos + torch.cat(x.chunk(2, -1)[::-1], -1) * sin,
        "pairing",
    ),
    "a factor": (lambda x, cos, sin: halves(x, cos, sin) * 1.0001, "pairing"),
    "a clamp": (lambda x, cos, sin: halves(x, cos, sin).clamp(-1e4, 1e4), "clamp"),
    "a detached half": (lambda x, cos, sin: x * cos + turn_halves(x).detach() * sin, "detaches"),
    "a branch on the length": (
        lambda x, cos, sin: halves(x, cos, sin if x.shape[2] < 20 else -sin),
        "this size",
    ),
    "an unpacked length": (
        lambda x, cos, sin: halves(x, cos, sin * (1 if max(x.shape[:3]) < 20 else 2)),
        "size|pairing",
    ),
    "only some tokens": (rotate_only_the_first_tokens, "slice"),
    "only some tokens returned": (
        lambda x, cos, sin: halves(x, cos, sin)[:, :, :20],
        "size|slice|shape",
    ),
}


@pytest.mark.parametrize("name", NEAR_ROTATIONS)
def test_a_near_rotation_is_left_alone_with_its_reason(name):
    function, reason = NEAR_ROTATIONS[name]
    ours, stock = patched_pair(Attention(function, "head"))
    for length in (5, 23):
        ours.tables = stock.tables = list(randn(2, 2, length, 32))
        assert_same(ours, stock, randn(2, length, 96), randn(2, length, 64))
    report = normswap.report(ours)
    assert report.sites[0].backend == "pytorch"
    assert any(word in report.sites[0].reason for word in reason.split("|"))
    assert [entry.backend for entry in report.swapped] == ["triton"] * 2


def test_angles_that_need_a_gradient_get_it():
    (ours, stock), inputs, gradients = (
        patched_pair(Attention("halves", "head")),
        (randn(2, 5, 96), randn(2, 5, 64)),
        [],
    )
    angles = randn(2, 2, 5, 32).requires_grad_()
    for module in (ours, stock):
        module.tables = list(angles)
        gradients.append(torch.autograd.grad(sum(y.sin().sum() for y in module(*inputs)), angles))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
    assert "need a gradient" in normswap.report(ours).sites[0].reason


def test_a_rotation_by_one_complex_table_is_not_said_to_have_angles_that_need_a_gradient():
    transformers = pytest.importorskip("transformers")
    config = transformers.Llama4TextConfig(hidden_size=64, num_attention_heads=2, head_dim=32)
    config.num_key_value_heads, config._attn_implementation = 2, "eager"
    attention = transformers.models.llama4.modeling_llama4.Llama4TextAttention(config, 0)
    ours, stock = patched_pair(attention)
    x, table = randn(2, 5, 64), torch.complex(*randn(2, 2, 5, 16))
    outputs = [module(x, table, None)[0] for module in (ours, stock)]
    torch.testing.assert_close(*outputs, rtol=1e-4, atol=1e-4)
    assert "not floating-point" in normswap.report(ours).sites[0].reason


@pytest.mark.parametrize("model_type", ["d_fine", "prophetnet", "superglue"])
def test_other_helpers_that_multiply_and_join_are_not_reported_as_rotations(model_type):
    transformers = pytest.importorskip("transformers")
    model = build_on_meta(transformers.AutoConfig.for_model(model_type))
    report = normswap.report(normswap.patch(model))
    assert [site.name for site in report.sites if site.computes == "rotary embedding"] == []


def test_a_replaced_global_takes_effect_and_a_new_length_records_nothing(monkeypatch):
    ours, stock = patched_pair(Attention("halves", None))

    def check(length):
        ours.tables = stock.tables = list(randn(2, 2, length, 32))
        assert_same(ours, stock, randn(2, length, 96), randn(2, length, 64))
        return sites_on_triton(ours)

    assert check(5)
    with monkeypatch.context() as change:
        change.delattr("normswap.recognize.formulas.record")
        assert check(9)
    monkeypatch.setattr(blocks, "turn_halves", lambda x: x.flip(-1))
    assert not check(9)


def test_a_global_that_was_replaced_during_an_earlier_patch_is_fused_once_it_is_back(monkeypatch):
    class Rotating(nn.Module):
        def forward(self, x):
            return halves(x, cos, sin)

    x, (cos, sin) = randn(2, 3, 5, 32), randn(2, 2, 1, 5, 32)
    with monkeypatch.context() as change:
        change.setitem(globals(), "halves", lambda x, cos, sin: x + cos + sin)
        assert_same(*patched_pair(Rotating()), x)
    ours, stock = patched_pair(Rotating())
    assert_same(ours, stock, x)
    assert sites_on_triton(ours)


@pytest.mark.parametrize("first", [nn.SiLU(), nn.Linear(8, 8)])
def test_a_method_that_was_replaced_after_an_earlier_patch_is_the_one_that_is_fused(first):
    class Indirect(Gated):
        def gate(self, a, b):
            return self.activation(a) * b

        def forward(self, x):
            return self.gate(*x.chunk(2, -1))

    def gate(self, a, b):
        return self.activation(b) * a

    patched_pair(Indirect(first))
    Indirect.gate = gate
    ours, stock = patched_pair(Indirect(nn.SiLU()))
    assert_same(ours, stock, randn(3, 16))
    assert sites_on_triton(ours)


@pytest.mark.parametrize(
    ("activation", "reason"),
    [(nn.Tanh(), "none of"), (nn.ReLU(inplace=True), "writes")],
)
def test_another_activation_is_left_alone_with_its_reason(activation, reason):
    ours, stock = patched_pair(Gated(activation))
    assert reason in normswap.report(ours).sites[0].reason
    x = randn(3, 16)
    torch.testing.assert_close(ours(x.clone()), stock(x.clone()))
    assert reason in normswap.report(ours).sites[0].reason


class Spellings(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.way, self.act, self.norm, self.spoil = (
            way,
            nn.Sigmoid(),
            RMS(16),
            nn.ReLU(inplace=True),
        )

    def forward(self, a, b):
        a, way = a * 1, self.way
        if way == "over two statements":
            gate = self.act(a)
            up = b * 2
            return up * gate
        if way == "broadcast":
            return self.act(a) * b[:1]
        if way == "transposed":
            return self.act(a) * b.mT.contiguous().mT
        if way == "a number":
            factor = 2.0
            return self.act(a) * factor
        if way == "read twice":
            twice = self.act(a)
            product = twice * b
            twice.register_hook(lambda gradient: 2 * gradient)
            return product
        if way == "input spoilt in between":
            early = self.act(a)
            other = self.spoil(a)
            return early * other
        if way == "a branch not taken":
            y = self.norm(a)
            if b is None:
                y = y * (1 + b) + b
            with torch.no_grad():
                constant = y.sum()
            return y + constant
        return self.norm(a) * (1 + b[:, :1]) + b[0]


@pytest.mark.parametrize(
    "way",
    [
        "over two statements",
        "broadcast",
        "transposed",
        "a number",
        "read twice",
        "input spoilt in between",
        "a branch not taken",
        "a scale per row",
    ],
)
def test_each_spelling_computes_what_it_did(way):
    ours, stock = patched_pair(Spellings(way))
    assert_same(ours, stock, *randn(2, 4, 16))
    assert sites_on_triton(ours) == ["gated activation"] * (way == "over two statements")


def test_a_scale_that_does_not_broadcast_raises_the_originals_error():
    errors = []
    for module in patched_pair(blocks.Modulated(16, widens=False)):
        with pytest.raises(RuntimeError) as error:
            module(*randn(2, 2, 5, 16), randn(3, 1, 48))
        errors.append(str(error.value))
    assert errors[0] == errors[1]


def test_the_report_follows_the_latest_call():
    model, stock = pair("qwen3", num_hidden_layers=1)
    layer = normswap.patch(model, kernel="triton", replay=False, unpad=False).model.layers[0]
    assert [(e.backend, e.reason) for e in normswap.report(model).sites] == [(None, "")] * 2
    watched = (layer.post_attention_layernorm, layer.mlp.act_fn, layer.self_attn.q_norm)
    handles = [module.register_forward_hook(lambda *_: None) for module in watched]
    assert_same_step(model, stock, batch("qwen3"))
    report = normswap.report(model)
    assert (report.fused, "hooks" in report.unfused[0].reason) == ([], True)
    assert sites_on_triton(model) == ["rotary embedding"]
    for handle in handles:
        handle.remove()
    assert_same_step(model, stock, batch("qwen3"))
    assert (len(normswap.report(model).fused), len(sites_on_triton(model))) == (1, 2)


@pytest.mark.parametrize(
    ("options", "count"), [({}, 2), ({"fuse": False}, 0), ({"exclude": "mlp"}, 1)]
)
def test_fuse_and_exclude_turn_sites_off(options, count):
    model = pair("llama", num_hidden_layers=1)[0]
    normswap.patch(model, kernel="triton", replay=False, unpad=False, **options)
    model(**batch("llama"))
    assert len(sites_on_triton(model)) == len(normswap.report(model).sites) == count


def test_packed_sequences():
    (model, stock), inputs = pair("qwen3", use_cache=False), batch("qwen3")
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4], [0, 1, 0, 1, 2, 3, 0, 1]], device=DEVICE)
    assert_same_step(
        normswap.patch(model, kernel="triton"), stock, {**inputs, "position_ids": positions}
    )
    assert len(sites_on_triton(model)) == 4


class Inline(nn.Module):
    """Norms with no module of their own: in a function, in a method, and called on the spot."""

    def __init__(self):
        super().__init__()
        self.linear, self.gain = nn.Linear(16, 16), nn.Parameter(torch.ones(16))

    def own(self, x):
        return F.layer_norm(x, (16,), self.gain, eps=1e-3)

    def forward(self, x):
        x = x + self.linear(plain_norm(x))
        x = F.group_norm(self.own(x), 4, weight=self.gain)
        return F.layer_norm(x, x.shape[-1:], bias=self.gain)


plain_norm = blocks.plain_norm


def test_inline_norms_run_on_triton_and_satisfy_strict():
    stock = randomize(Inline()).to(DEVICE)
    ours = normswap.patch(copy.deepcopy(stock), kernel="triton", strict=True)
    assert_same(ours, stock, randn(5, 16))
    report = normswap.report(ours)
    ran = sorted(
        e.name for e in report.sites if (e.computes, e.backend) == ("inline norm", "triton")
    )
    assert ran == ["group_norm", "layer_norm", "own", "plain_norm"]
    assert (
        report.summary
        == "normswap: norms: 4 taken, 0 left, 1 not run; residual adds: 1 taken, 0 left"
    )
    assert not report.skipped


class DistantAdds(nn.Module):
    def __init__(self):
        super().__init__()
        self.viewed, self.cast, self.helped, self.inner, self.later = [
            nn.LayerNorm(16) for _ in range(5)
        ]

    def add(self, a, b):
        return a + b

    def finish(self, a, b):
        return self.inner(a + b)

    def forward(self, a, b):
        a = self.viewed((a + b).view(-1, 16))
        total = a + b
        a = self.cast(total.to(torch.float32))
        a = self.helped(self.add(a, b))
        b = b * 1
        total = self.finish(a, b) + a
        b = b.tanh_()
        return self.later(total) * b


def test_an_add_before_a_norm_is_fused_or_listed():
    ours, stock = patched_pair(DistantAdds())
    assert_same(ours, stock, *randn(2, 5, 16))
    report = normswap.report(ours)
    assert [entry.name for entry in report.fused] == ["cast", "inner"]
    reasons = {entry.name: entry.reason for entry in report.unfused}
    assert list(reasons) == ["viewed", "helped", "later"]
    assert ["view" in reasons["viewed"], "method" in reasons["helped"]] == [True, True]


class Halves(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.norm = nn.Linear(16, 16), nn.Linear(16, 16), RMS(16)
        self.register_buffer("tables", torch.randn(2, 4, 16))

    def rotate(self, q, k, cos, sin):
        return q * cos + turn_halves(q) * sin, k * cos + turn_halves(k) * sin

    def forward(self, x):
        cos, sin = self.tables
        return self.rotate(self.q(x), self.k(self.norm(x)), cos, sin)


def test_q_and_k_have_backwards_of_their_own():
    x, results = randn(3, 4, 16), []
    for module in (pair := patched_pair(Halves())):
        module.k.weight.register_hook(lambda gradient: 2 * gradient)
        for y in module(x):
            y.sin().sum().backward()
            results.append(
                [p.grad if p.grad is None else p.grad.clone() for p in module.parameters()]
            )
    torch.testing.assert_close(results[:2], results[2:], rtol=1e-4, atol=1e-4)
    assert sites_on_triton(pair[0]) == ["rotary embedding"]


@pytest.mark.parametrize("dtype", [torch.long, torch.bool, torch.complex64])
@pytest.mark.parametrize("side", [0, 1])
def test_operands_that_are_no_real_floats(dtype, side):
    class Mixed(nn.Module):
        def forward(self, a, b):
            return torch.sigmoid(a) * b, F.layer_norm((a + b).real.float(), (16,)) * (1 + a) + b

    operands = list(3 * randn(2, 4, 16))
    operands[side] = operands[side].to(dtype)
    ours, stock = patched_pair(Mixed())
    torch.testing.assert_close(ours(*operands), stock(*operands), rtol=1e-4, atol=1e-4)


def test_a_second_derivative_reaches_a_weight_that_the_original_does_not_save():
    x, results = randn(3, 16).requires_grad_(), []
    for module in patched_pair(blocks.OnePlusRMS(16)):
        (dx,) = torch.autograd.grad(module(x).sin().sum(), x, create_graph=True)
        results.append(torch.autograd.grad(dx.square().sum(), [x, module.weight]))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("family", "snapshots"), [("qwen3", 1), ("bert", 0)])
def test_usual_blocks_copy_only_what_their_caller_could_change(family, snapshots):
    model = normswap.patch(pair(family, num_hidden_layers=1)[0].bfloat16(), kernel="triton")
    output = model.base_model(batch(family)["input_ids"])[0]
    nodes, plans = [output.grad_fn], {}
    for node in nodes:
        nodes += [earlier for earlier, _ in node.next_functions if earlier and earlier not in nodes]
        plans |= {node: node.plan} if hasattr(node, "plan") else {}
    assert not any(plan._snapshots or plan.cloned for plan in plans.values())
    # The input of a block's first norm, and of the model's last.
    copied = [p for p in plans.values() if p.spec.residual_dtype and "residual" not in p.operands]
    assert len(copied) == 2 * snapshots
