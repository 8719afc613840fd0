"""Whole models with experts."""

import copy
import json
import pickle
from pathlib import Path

import pytest
import torch
import transformers
from transformers.integrations import moe

import normswap
from normswap import cli
from tests import models
from tests.experts.support import (
    BF16,
    assert_same_bits,
    language_model,
    outcomes,
    patched,
    with_lora,
)
from tests.replay.support import checkpointed
from tests.support import DEVICE, ON_CPU, needs_gpu, python


def batch(length=6):
    ids = torch.randint(3, 50, (2, length), device=DEVICE)
    return {"input_ids": ids, "labels": ids}


@pytest.mark.sampled(6)
@pytest.mark.parametrize("model_type", ["qwen2_moe", "qwen3_moe", "gpt_oss", "mixtral"])
@pytest.mark.parametrize("has_lora", [False, True])
def test_a_checkpointed_step(model_type, has_lora):
    stock = language_model(model_type)
    checkpointed(stock)
    stock = with_lora(stock, target_modules=["q_proj"]) if has_lora else stock
    models.assert_same_step(ours := patched(stock), stock, batch())
    assert outcomes(ours) == {"triton"} and outcomes(ours, "gated activation") <= {"triton"}
    assert outcomes(ours, "LoRA on experts") == ({"triton"} if has_lora else set())


def test_copies_are_patched_and_the_saved_files_are_stocks(tmp_path):
    stock, given = language_model("qwen3_moe"), batch()
    ours = patched(stock)
    for name, model in (("ours", ours), ("stock", stock)):
        model.save_pretrained(tmp_path / name)
    for file in (tmp_path / "stock").iterdir():
        assert file.read_bytes() == (tmp_path / "ours" / file.name).read_bytes()
    ours = with_lora(ours)
    with torch.no_grad():
        due = ours(**given).logits
        for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
            assert_same_bits(twin(**given).logits, due)
            assert outcomes(twin, "LoRA on experts") == {"triton"}


@pytest.mark.skipif("auto" not in moe.ALL_EXPERTS_FUNCTIONS, reason="needs a newer transformers")
@pytest.mark.parametrize("picked", ["grouped_mm", "batched_mm"])
def test_transformers_still_picks_the_back_end_of_each_call(picked, monkeypatch):
    monkeypatch.setattr(moe, "get_best_experts_implementation", lambda *_: picked)
    model = patched(language_model("qwen3_moe"))
    model.set_experts_implementation("auto")
    model(**batch())
    left = "transformers picked `batched_mm` for this call"
    assert outcomes(model) == {"triton" if picked == "grouped_mm" else left}


def test_inspect_verifies_experts(tmp_path, capsys):
    language_model("gpt_oss", num_hidden_layers=2).config.save_pretrained(tmp_path)
    assert cli.main(["inspect", str(tmp_path), "--verify", "--json"]) == 0
    checks = json.loads(capsys.readouterr().out)["verified"]
    assert [check["passed"] for check in checks if check["computes"] == "experts"] == [True, True]


@pytest.mark.exhaustive
def test_most_classes_are_fused_and_none_differs():
    pytest.importorskip("diffusers")
    packages = [path.name for path in Path(transformers.__file__).with_name("models").iterdir()]
    command = ["-m", "benchmarks.census", "--parts", "experts", "--only", *packages]
    found = json.loads(python(*command, env=ON_CPU).stdout)["experts"]
    assert [r for r in found.values() if r.startswith(("MISMATCH", "CRASH"))] == []
    assert sum(not reason for reason in found.values()) >= 0.85 * len(found) > 40


@needs_gpu
@pytest.mark.parametrize("has_lora", [False, True])
@pytest.mark.parametrize("model_type", ["qwen3_moe", "qwen2_moe", "gpt_oss"])
def test_blocks_are_replayed_whatever_the_routing(model_type, has_lora):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("off Hopper, PyTorch's grouped matmul waits for the GPU")
    stock = language_model(model_type, BF16, num_hidden_layers=4)
    checkpointed(stock)
    stock = with_lora(stock) if has_lora else stock
    plain, replayed = patched(stock, replay=False), patched(stock, replay=True)
    for _ in range(6):
        given = batch(16)
        assert_same_bits(models.step(replayed, given), models.step(plain, given))
    assert outcomes(replayed, "replay") == {"graph"}, normswap.report(replayed)
    assert outcomes(replayed) == {"triton"}
