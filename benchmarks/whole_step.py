"""Whole training steps, head and optimizer included: `normswap bench`, and the LM recipe."""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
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
RECIPE = Path(__file__).parent.parent / "recipes" / "finetune_lm.py"


def whole_step(name: str) -> dict[str, Any]:
    batch_size, length = MODELS[name].batch[:2]
    settings = {"precision": "bf16-mixed", "compile": False, "rounds": 7}
    options = argparse.Namespace(model=name, batch_size=batch_size, length=length, **settings)
    result = bench.measure(MODELS[name].build(torch.float32, HEADS[name]), options)
    print(bench.render(result), flush=True)
    del result["environment"]
    torch.cuda.empty_cache()
    return result


def recipe(model: str, flags: list[str]) -> dict[str, Any]:
    """200 steps on real text, from the model's config and tokenizer."""
    with tempfile.TemporaryDirectory() as folder:
        options = ["--model", model, "--random-weights", "--learning-rate", "1e-4"]
        options += ["--batch-size", "8", "--length", "1024", "--output", folder]
        output = subprocess.check_output([sys.executable, RECIPE, *options, *flags], text=True)
        print(output[output.rindex("normswap:") :], flush=True)
        metrics = json.loads((Path(folder) / "metrics.json").read_text())
    metrics["losses"] = [round(loss, 3) for loss in metrics["losses"]]
    return {"variant": "stock" if flags else "ours", **metrics}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["bench", "recipe"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="for the recipe")
    options = parser.parse_args()
    if options.part == "bench":
        store.save("whole_step", [whole_step(name) for name in HEADS])
    else:
        for flags in ([], ["--stock"]):
            store.update("recipe", recipe(options.model, flags), ("variant",))


if __name__ == "__main__":
    main()
