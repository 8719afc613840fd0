"""Writes the pickles that a release must leave loadable. Run it at that release's commit:

    python tests/swap/pickles/make.py FOLDER

Each file holds a patched model that has trained for a step, an input, and the model's output.
"""

import os
import sys
from pathlib import Path

os.environ["TRITON_INTERPRET"] = "1"

import peft
import torch
from torch import nn
from transformers import Qwen3Config
from transformers.models.qwen3 import modeling_qwen3

import normswap


def models():
    def encoder():
        return nn.TransformerEncoderLayer(16, 2, 16, dropout=0.0, batch_first=True)

    def qwen3():
        mlp = modeling_qwen3.Qwen3MLP(Qwen3Config(hidden_size=16, intermediate_size=8))
        del mlp.config
        return nn.Sequential(modeling_qwen3.Qwen3RMSNorm(16), mlp)

    def lora():
        config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        return peft.inject_adapter_in_model(config, qwen3())

    layers = nn.Sequential(
        normswap.FusedLayerNorm(16, kernel="triton"),
        normswap.SwishLayerNorm(16, kernel="triton"),
        normswap.FusedRMSNorm(16, kernel="triton", quant=normswap.Quant(torch.int8, fake=True)),
    )
    return {
        "fused": (encoder(), {"kernel": "triton"}),
        "excluded": (encoder(), {"kernel": "triton", "fuse": False, "exclude": "norm1"}),
        "auto": (encoder(), {}),
        "qwen3": (qwen3(), {"kernel": "triton"}),
        "recompute": (qwen3(), {"kernel": "triton", "recompute": True}),
        "lora": (lora(), {"kernel": "triton"}),
        "layers": (layers, {"kernel": "triton"}),
    }


if __name__ == "__main__":
    torch.manual_seed(0)
    for name, (model, options) in models().items():
        for parameter in model.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)
        x = torch.randn(2, 3, 16)
        with torch.autocast("cpu", torch.bfloat16):
            normswap.patch(model, **options)(x).sum().backward()
        model.zero_grad()
        found = normswap.report(model)
        counts = [len(found.swapped), len(found.skipped), len(found.fused)]
        stored = {"model": model, "input": x, "output": model(x).detach(), "counts": counts}
        torch.save(stored, Path(sys.argv[1]) / f"{name}.pt")
