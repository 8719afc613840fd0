"""Run a Llama-style MLP block as a norm into an fp8 or int8 matmul, beside bf16.

    python recipes/quantize_mlp.py --model HuggingFaceTB/SmolLM2-135M --layer 10

The norm's kernel writes the quantised activations that the gate and up projections read, with a
scale per token. Their weights have a scale per output channel. The down projection stays in bf16.
"""

from __future__ import annotations

import argparse
import functools
import sys
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.utils.benchmark import Timer

import normswap
from helpers import runs


def block_input(model: Any, norm: torch.nn.Module, ids: Tensor) -> Tensor:
    """What the norm is given when the model reads `ids`, one token per row."""
    seen: list[Tensor] = []
    with norm.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        model(ids)
    return seen[0].flatten(0, 1)


def quantize_weight(weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    bound = 127 if dtype == torch.int8 else 448
    scale = weight.float().abs().amax(1, keepdim=True).clamp(min=1e-12) / bound
    units = weight.float() / scale
    return (units.round() if dtype == torch.int8 else units).to(dtype).T, scale.T


def matmul(x: Any, weight: Tensor, scale: Tensor) -> Tensor:
    if weight.dtype == torch.int8:
        return (torch._int_mm(x.values, weight) * x.scale).mul_(scale).bfloat16()
    if weight.is_cuda:
        return torch._scaled_mm(x.values, weight, x.scale, scale, out_dtype=torch.bfloat16)
    # A CPU has no fp8 matmul with a scale per row.
    return (x.dequantize() @ weight.float() * scale).bfloat16()


@torch.no_grad()
def main(argv: list[str] | None = None) -> None:
    gpu = runs.has_gpu()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--layer", type=int, default=10)
    parser.add_argument("--sequences", type=int, default=128 if gpu else 1, help="of 256 tokens")
    parser.add_argument("--random-weights", action="store_true", help="read only the config")
    options = parser.parse_args(argv)
    if options.sequences < 1:
        parser.error("--sequences must be positive")

    device, auto = "cuda" if gpu else "cpu", transformers.AutoModel
    try:
        config = transformers.AutoConfig.from_pretrained(options.model)
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        model = (
            auto.from_config(config)
            if options.random_weights
            else auto.from_pretrained(options.model)
        )
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot load {options.model}: {str(error).splitlines()[0]}")
    if not 0 <= options.layer < config.num_hidden_layers:
        sys.exit(f"error: --layer must be below {config.num_hidden_layers}")
    model.to(device, torch.float32).eval()
    try:
        layer = model.layers[options.layer]
        norm, mlp, eps = layer.post_attention_layernorm, layer.mlp, config.rms_norm_eps
        gate_and_up = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight])
    except AttributeError as error:
        sys.exit(f"error: {options.model} is not laid out like Llama: {error}")

    ids = tokenizer("\n".join(topics.values()), return_tensors="pt", verbose=False).input_ids[0]
    x = block_input(
        model, norm, ids[: len(ids) // 256 * 256].view(-1, 256)[: options.sequences].to(device)
    )
    exact = mlp(norm(x))
    x, gain, down = x.bfloat16(), norm.weight.bfloat16(), mlp.down_proj.weight.bfloat16()

    def block(project: Any, quant: normswap.Quant | None) -> Tensor:
        gate, up = project(normswap.functional.rms_norm(x, gain, eps=eps, quant=quant)).chunk(2, 1)
        return (mlp.act_fn(gate) * up) @ down.T

    bf16_weight = gate_and_up.bfloat16().T
    variants = {"bf16": functools.partial(block, lambda y: y @ bf16_weight, None)}
    for name, dtype in (("fp8", torch.float8_e4m3fn), ("int8", torch.int8)):
        if name == "fp8" and gpu and torch.cuda.get_device_capability() < (8, 9):
            print("fp8: this card has no fp8 matmul")
            continue
        weight, scale = quantize_weight(gate_and_up, dtype)
        project = functools.partial(matmul, weight=weight, scale=scale)
        variants[name] = functools.partial(block, project, normswap.Quant(dtype))

    place = torch.cuda.get_device_name() if gpu else "a CPU"
    print(f"layer {options.layer}, {len(x)} tokens, on {place}")
    for name, run in variants.items():
        error = (run() - exact).norm() / exact.norm()
        seconds = Timer("run()", globals={"run": run}).timeit(20 if gpu else 1).mean
        print(f"{name:5} relative error against fp32 {error:.4f}, {1e3 * seconds:.3f} ms")


if __name__ == "__main__":
    main()
