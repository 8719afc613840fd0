"""Whole training steps, head and optimizer included, as `normswap bench` measures them."""

from __future__ import annotations

import argparse
from typing import Any

import torch
import transformers

from benchmarks import store
from benchmarks.models import MODELS
from normswap.cli import bench

HEADS = {
    "Qwen3-0.6B": transformers.AutoModelForCausalLM,
    "Gemma3-1B": transformers.AutoModelForCausalLM,
    "Llama-1B": transformers.AutoModelForCausalLM,
    "BERT-base": transformers.AutoModelForMaskedLM,
    "ViT-B": transformers.AutoModelForImageClassification,
}


def whole_step(name: str) -> dict[str, Any]:
    batch_size, length = MODELS[name].batch[:2]
    settings = {"precision": "bf16-mixed", "compile": False, "rounds": 7}
    options = argparse.Namespace(model=name, batch_size=batch_size, length=length, **settings)
    result = bench.measure(MODELS[name].build(torch.float32, HEADS[name]), options)
    print(bench.render(result), flush=True)
    del result["environment"]
    torch.cuda.empty_cache()
    return result


if __name__ == "__main__":
    store.save("whole_step", [whole_step(name) for name in HEADS])
