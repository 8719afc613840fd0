"""Writes the pickles that a release must leave loadable. Run it at that release's commit:

    python tests/swap/pickles/make.py FOLDER

Each file holds a patched model that has trained for a step, an input, and the model's output.
`objects.pkl` holds a report and a callback.
"""

import os
import pickle
import sys
from pathlib import Path
from types import SimpleNamespace

os.environ["TRITON_INTERPRET"] = "1"

import peft
import torch
from torch import nn
from transformers import Qwen3Config, Qwen3MoeConfig, ViTConfig
from transformers.models.qwen3 import modeling_qwen3
from transformers.models.qwen3_moe import modeling_qwen3_moe
from transformers.models.vit import modeling_vit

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

    def experts():
        sizes = {"hidden_size": 16, "moe_intermediate_size": 8, "num_experts_per_tok": 2}
        block = modeling_qwen3_moe.Qwen3MoeSparseMoeBlock(Qwen3MoeConfig(num_experts=2, **sizes))
        block.experts.config = SimpleNamespace(_experts_implementation="grouped_mm")
        for parameter in block.parameters():
            nn.init.normal_(parameter, std=0.1)
        return nn.Sequential(modeling_qwen3.Qwen3RMSNorm(16), block)

    def lora_on_experts():
        targets = {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}
        config = peft.LoraConfig(r=2, init_lora_weights=False, **targets)
        return peft.inject_adapter_in_model(config, experts())

    def blocks():
        config = ViTConfig(hidden_size=16, intermediate_size=8, num_attention_heads=2)
        stack = nn.Sequential(modeling_vit.ViTLayer(config), modeling_vit.ViTLayer(config))
        for module in stack.modules():
            if hasattr(module, "config"):
                module.config = SimpleNamespace(_attn_implementation="sdpa")
        return stack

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
        "experts": (experts(), {"kernel": "triton"}),
        "lora_on_experts": (lora_on_experts(), {"kernel": "triton"}),
        "replay": (blocks(), {"kernel": "triton", "replay": True}),
        "layers": (layers, {"kernel": "triton"}),
    }


def write_objects(folder):
    report = normswap.report(normswap.patch(nn.Sequential(nn.LayerNorm(16))))
    callback = normswap.NormSwap(kernel="triton", fuse=False, exclude="norm1", strict=True)
    (folder / "objects.pkl").write_bytes(pickle.dumps([report, callback]))


if __name__ == "__main__":
    write_objects(Path(sys.argv[1]))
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
