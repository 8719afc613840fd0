"""The finetuning recipes, patched and stock, on a Qwen3 that `from_pretrained` loads.

Liger's RMSNorm is mapped locally, as the Hub maps it, so the stock runs use it.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import io
import json
import re
import tempfile
import traceback
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks import store
from benchmarks.models import MODELS
from recipes import finetune_chat, finetune_lm
from tests.integrations.hub import local_hub

RUNS = {
    "finetune_chat --liger": (finetune_chat, ["--liger"]),
    "finetune_chat": (finetune_chat, []),
    "finetune_lm": (finetune_lm, []),
}


def run(name: str, is_stock: bool, arguments: list[str]) -> dict[str, Any]:
    recipe, flags = RUNS[name]
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as out:
        recipe.main([*arguments, *flags, *["--stock"] * is_stock, "--output", folder])
        metrics = json.loads(Path(folder, "metrics.json").read_text())
    report = out.getvalue().rpartition("normswap:")[2]
    norms = re.findall(
        r"^\S+ +(\d+) +\w+RMSNorm .*? (triton|pytorch|skipped|not run)", report, re.M
    )
    print(name, "stock" if is_stock else report, flush=True)
    return {
        "recipe": name,
        "variant": "stock" if is_stock else "ours",
        "norms": sum(int(count) for count, _ in norms),
        "norms_on_triton": sum(int(count) for count, backend in norms if backend == "triton"),
        "tokens_per_second": round(metrics["tokens_per_second"]),
        "peak_gib": round(metrics["peak_gib"], 2),
        "losses": [round(loss, 3) for loss in metrics["losses"]],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--layers", type=int, default=8)
    options, others = parser.parse_known_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.tokenizer)
    config = MODELS["Qwen3-0.6B"].config(
        num_hidden_layers=options.layers, vocab_size=len(tokenizer)
    )
    torch.manual_seed(0)
    # cuDNN's attention plans for each new length, which only the first run would pay for.
    torch.backends.cuda.enable_cudnn_sdp(False)
    with tempfile.TemporaryDirectory() as folder, local_hub():
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        arguments = ["--model", folder, "--steps", "30", "--batch-size", "8", "--length", "1024"]
        for name in RUNS:
            for is_stock in (True, False):
                try:
                    row = run(name, is_stock, arguments + others)
                except (Exception, SystemExit):
                    traceback.print_exc()
                else:
                    print({**row, "losses": row["losses"][::6]}, flush=True)
                    store.update("recipe", row, ("recipe", "variant"))


if __name__ == "__main__":
    main()
