"""Each row of the report is about the code that runs."""

import copy
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import normswap
from normswap.cli.models import build_on_meta
from tests.blocks import RMS
from tests.fuse import generator
from tests.models import batch, build, step
from tests.support import DEVICE, randn

pytestmark = pytest.mark.filterwarnings("ignore:normswap. no norm was swapped")


def rows(model, computes):
    return [entry for entry in normswap.report(model).sites if entry.computes == computes]


@pytest.mark.parametrize(
    ("body", "taken"),
    [
        ("c = a + b; c = c + self.first(self.rms(c))", "residual adds: 1"),
        ("c = a + b; c = self.first(self.rms(c)) + c", "residual adds: 1"),
        (
            "c = a + b; c = c + self.first(self.rms(c)); c = c + self.second(self.layer(c))",
            "residual adds: 2",
        ),
        ("c = self.rms(self.gain * a + b)", "residual adds: 1"),
        ("c = self.rms(b + a * self.gain)", "residual adds: 1"),
        ("c = self.rms(a) * (1 + b) + r", "modulations: 1"),
        ("c = r + (b + self.gain) * self.rms(a)", "modulations: 1"),
        ("c = (b + self.flag) * self.rms(a)", "modulations: 1"),
        ("c = b * F.silu(a)", "gated activations: 1"),
        ("c = self.long(a)", "activations: 1"),
    ],
)
def test_each_spelling_is_taken_in_one_kernel(body, taken, tmp_path):
    source = generator.source_with([*body.split("; "), "return c"])
    stock = generator.load(source, 0, tmp_path).Block(generator.random.Random(0)).to(DEVICE)
    model, inputs = (
        normswap.patch(copy.deepcopy(stock), kernel="triton"),
        randn(2, *generator.SHAPE),
    )
    assert f"{taken} taken, 0 left" in normswap.report(model).summary
    torch.testing.assert_close(model(*inputs), stock(*inputs), rtol=1e-4, atol=1e-4)
    found = normswap.report(model)
    assert f"{taken} taken, 0 left" in found.summary
    assert {entry.backend for entry in (*found.fused, *found.sites)} == {"triton"}


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("t = F.silu(a); self.poke(); c = t * b", "`self.poke` runs between"),
        ("c = F.silu(a) * self.spoil(b)", "`self.spoil` runs between"),
        ("t = F.silu(a); c = t * b + t", "other code reads"),
        ("t = self.rms(a); b += 1; c = F.silu(t)", "`b += 1` runs between"),
    ],
)
def test_a_site_that_is_left_says_why_before_any_call(body, reason, tmp_path):
    source = generator.source_with([*body.split("; "), "return c"])
    model = normswap.patch(generator.load(source, 0, tmp_path).Block(generator.random.Random(0)))
    (entry,) = normswap.report(model).sites
    assert reason in entry.reason
    assert "0 taken, 1 left" in normswap.report(model).summary


def on_meta(model_type, **options):
    config = transformers.AutoConfig.for_model(model_type, num_hidden_layers=4, **options)
    return normswap.patch(build_on_meta(config))


@pytest.mark.parametrize("model_type", ["qwen3_moe", "deepseek_v3", "gpt_oss"])
def test_experts_are_listed_by_the_back_end_that_runs(model_type):
    model = on_meta(model_type)
    model.set_experts_implementation("grouped_mm")
    assert {entry.reason for entry in rows(model, "experts")} == {""}
    assert not any(entry.reason for entry in rows(model, "gated activation"))
    model.set_experts_implementation("eager")
    assert {"`eager`" in entry.reason for entry in rows(model, "experts")} == {True}


@pytest.mark.parametrize(
    ("model_type", "left"),
    [("deepseek_v2", 4), ("roformer", 4), ("llava_next_video", 0), ("rf_detr", 0)],
)
def test_rotations_that_are_left_have_a_row_and_other_helpers_none(model_type, left):
    model = (
        on_meta(model_type)
        if left
        else normswap.patch(build_on_meta(transformers.AutoConfig.for_model(model_type)))
    )
    assert sum(bool(entry.reason) for entry in rows(model, "rotary embedding")) == left


def test_the_rotation_of_an_attention_processor_has_a_row():
    diffusers = pytest.importorskip("diffusers")
    with torch.device("meta"):
        model = normswap.patch(diffusers.QwenImageTransformer2DModel(num_layers=1))
    assert [entry.name for entry in rows(model, "rotary embedding")] == [
        "transformer_blocks.0.attn"
    ]


def test_ligers_rotation_is_said_to_be_ligers(monkeypatch):
    rope = pytest.importorskip("liger_kernel.transformers.rope")
    modeling = transformers.models.qwen3.modeling_qwen3
    monkeypatch.setattr(modeling, "apply_rotary_pos_emb", rope.liger_rotary_pos_emb)
    assert {entry.reason for entry in rows(on_meta("qwen3"), "rotary embedding")} == {
        "Liger-Kernel computes it"
    }


class Optional(nn.Module):
    """Like Gemma 4's block: an add under a flag, and a name that is used again and scaled."""

    def __init__(self, adds):
        super().__init__()
        self.adds, self.norm, self.gate = adds, RMS(16), nn.Linear(16, 16)

    def forward(self, x):
        h = x.tanh()
        if self.adds:
            h = h + x
        h = self.gate(self.norm(h))
        h = F.gelu(h)
        h = h * x
        h *= 2
        return h


@pytest.mark.parametrize("adds", [False, True])
def test_an_add_counts_only_if_its_branch_runs(adds):
    model = normswap.patch(Optional(adds).to(DEVICE), kernel="triton")
    for _ in range(2):
        found = normswap.report(model)
        assert (len(found.fused), len(found.unfused)) == (adds, not adds)
        assert "gated activations: 1 taken" in found.summary
        model(randn(3, 16))


def test_norms_that_peft_trains_as_copies_count_once():
    peft = pytest.importorskip("peft")
    saved = ["input_layernorm", "post_attention_layernorm"]
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=saved)
    model = normswap.patch(peft.get_peft_model(build("llama"), config), kernel="triton")
    step(model, batch("llama"))
    found = normswap.report(model)
    assert [entry.backend for entry in found.swapped] == ["triton"] * 5
    assert ["wrapper" in entry.reason for entry in found.unfused] == [True] * 2


def test_inline_norms_count_as_norms():
    class Inline(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(16, 16, device=DEVICE)

        def forward(self, x):
            return self.linear(F.rms_norm(x, (16,)))

    model = normswap.patch(nn.Sequential(Inline(), Inline()), kernel="triton")
    model(randn(3, 16))
    assert normswap.report(model).summary == "normswap: norms: 2 taken, 0 left"


@pytest.mark.parametrize(
    ("how", "reason"),
    [("plain", ""), ("checkpointed", "checkpointing"), ("dropout", "no linear layer")],
)
def test_recompute_says_where_it_took_effect(how, reason):
    model = build("llama", num_hidden_layers=1).train()
    if how == "checkpointed":
        model.gradient_checkpointing_enable()
    elif how == "dropout":
        mlp = model.model.layers[0].mlp
        mlp.down_proj = nn.Sequential(nn.Dropout(), mlp.down_proj)
    assert not rows(normswap.patch(model, kernel="triton"), "recompute")
    step(normswap.patch(model, kernel="triton", recompute=True), batch("llama"))
    found = {entry.name.rpartition(".")[2]: entry.reason for entry in rows(model, "recompute")}
    assert set(found) == {"input_layernorm", "post_attention_layernorm", "act_fn", "norm"}
    assert reason in found["act_fn"] and bool(reason) == bool(found["act_fn"])


def test_whole_blocks_come_first_with_the_padding_dropped():
    model = normswap.patch(build("llama").train(), replay=True, unpad=True)
    optimizer, ids = torch.optim.SGD(model.parameters(), 0.1), batch("llama", length=64)["labels"]
    mask = torch.arange(64, device=DEVICE) < torch.tensor([[64], [32]], device=DEVICE)
    for _ in range(2):
        labels = ids.masked_fill(~mask, -100)
        step(model, {"input_ids": ids, "attention_mask": mask, "labels": labels})
        optimizer.step()
    summary, _, first, second, *_ = str(normswap.report(model)).splitlines()
    assert summary.startswith("normswap: blocks to replay: ")
    assert "; blocks to unpad: 2 taken, 0 left, 25% of tokens dropped; norms: " in summary
    assert (first.split()[3], second.split()[3]) == ("replay", "unpad")


@pytest.mark.parametrize(
    ("family", "attention", "expected"),
    [
        ("llama", "sdpa", {}),
        ("llama", "eager", {"eager attention": 4}),
        ("gpt2", "eager", {"eager attention": 4}),
        ("qwen3_moe", "sdpa", {}),
        ("qwen3_next", "sdpa", {"recurrence": 3, "convolution": 3}),
        ("mamba2", "eager", {"recurrence": 4, "convolution": 4}),
        ("llama4_text", "sdpa", {"experts": 4}),
    ],
)
def test_large_work_that_is_left_alone_is_named(family, attention, expected):
    config = transformers.AutoConfig.for_model(
        family, num_hidden_layers=4, attn_implementation=attention
    )
    found = normswap.report(normswap.patch(build_on_meta(config)))
    assert Counter(entry.computes for entry in found.left_alone) == expected
    for entry in found.left_alone:
        assert f"0 taken, {expected[entry.computes]} left" in found.summary
        assert entry.reason in str(found)


def test_eval_mode_is_named_where_there_is_something_to_train():
    frozen = build("llama").requires_grad_(False)
    holder = normswap.patch(nn.ModuleDict({"policy": build("llama"), "reference": frozen}))
    assert normswap.report(holder).in_eval_mode == ("policy",)
    assert str(normswap.report(holder)).endswith("policy; before training, call `model.train()`")
    assert "eval mode" not in str(normswap.report(holder.train()))


def test_a_trainers_reference_is_not_to_be_trained_though_it_is_not_frozen():
    trainer = SimpleNamespace(model=nn.LayerNorm(8).eval(), ref_model=nn.LayerNorm(8).eval())
    assert normswap.report(trainer).in_eval_mode == ("model",)
