"""What `inspect` foresees for each block, against what a job then does."""

import json
from types import SimpleNamespace

import pytest
import torch
import transformers
from transformers.models.llama.modeling_llama import LlamaMLP

import normswap
from normswap.cli import checkpointing, inputs, main, models, peft
from normswap.replay import capture
from tests.folders import offline  # noqa: F401
from tests.models import FAMILIES, build
from tests.replay.stand_in import RecordingPool

pytestmark = pytest.mark.usefixtures("offline")
psutil = pytest.importorskip("psutil")
pytest.importorskip("peft")

BOTH = ["--lora", "--checkpointing"]


def save(family, folder):
    if family == "qwen3_moe":
        sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
        config = transformers.Qwen3MoeConfig(**FAMILIES["qwen3"][1], **sizes)
        model = transformers.Qwen3MoeForCausalLM(config)
    else:
        model = build(family, device="cpu")
    model.save_pretrained(folder)
    return str(folder)


def reasons(sites):
    blocks = [site for site in sites if site["computes"] in ("replay", "unpad")]
    return {(site["name"], site["computes"]): site["reason"] for site in blocks}


def foreseen(folder, flags, capsys):
    capsys.readouterr()
    assert main(["inspect", folder, "--json", *flags]) == 0
    return json.loads(capsys.readouterr().out)


def trained(folder, flags, monkeypatch):
    """With weights of its own, an optimizer, and graphs that record operators on the CPU."""
    monkeypatch.setattr(capture, "Pool", RecordingPool)
    model = models.load(folder, False, "cpu")
    if "--lora" in flags:
        model = peft.add_lora(model, in_fp32=True)
    if "--checkpointing" in flags:
        checkpointing.turn_on(model)
    normswap.patch(model.train(), replay=True, unpad=True)
    optimizer, batch = torch.optim.AdamW(model.parameters()), inputs.padded_batch(model, [24, 13])
    for _ in range(5):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return reasons(map(vars, normswap.report(model).sites))


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("qwen3", BOTH),
        ("gemma2", ["--checkpointing"]),
        ("bert", ["--lora"]),
        pytest.param("t5", BOTH, marks=pytest.mark.exhaustive),
        pytest.param("qwen3_moe", ["--lora"], marks=pytest.mark.exhaustive),
        pytest.param("qwen3_moe", ["--checkpointing"], marks=pytest.mark.exhaustive),
    ],
)
def test_it_foresees_what_a_job_does(family, flags, tmp_path, capsys, monkeypatch):
    found = foreseen(folder := save(family, tmp_path), flags, capsys)
    assert reasons(found["sites"]) == trained(folder, flags, monkeypatch) != {}
    assert {site["backend"] for site in found["sites"]} == {None}
    assert any(site["computes"] == "LoRA layer" for site in found["sites"]) == ("--lora" in flags)
    assert "Only a run on a GPU shows" in found["blocks_note"]


def waits(mlp, x):
    return mlp.down_proj(mlp.up_proj(x)) * (1 if x.sum() else 2)


def counts(mlp, x):
    mlp.calls = getattr(mlp, "calls", 0) + 1
    return mlp.down_proj(mlp.up_proj(x))


@pytest.mark.parametrize(("forward", "words"), [(waits, "waits for"), (counts, "changes an attr")])
def test_the_guards_and_the_audit_refuse_a_block(forward, words, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(LlamaMLP, "forward", forward)
    found = reasons(foreseen(save("llama", tmp_path), BOTH, capsys)["sites"])
    assert words in found["model.layers.1", "replay"]


def test_a_model_that_does_not_fit_is_said_not_to_be_examined(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1000))
    assert main(["inspect", save("llama", tmp_path), *BOTH]) == 0
    printed = capsys.readouterr().out
    assert "were not examined for replay and unpadding: that needs about" in printed
    assert "LoRA layers: 14 taken" in printed and "blocks to" not in printed
