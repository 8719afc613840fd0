"""`normswap bench`: a whole training step of the user's model, stock against patched."""

from __future__ import annotations

import argparse
import functools
import inspect
import json
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from normswap.cli import models, timing
from normswap.swap.patching import patch
from normswap.swap.reporting import report

NOISE = 1.02
"""A smaller speed-up is within what two runs of one variant differ by."""


def run(options: argparse.Namespace) -> int:
    models.load_config(options.model, options.trust_remote_code)
    if not torch.cuda.is_available():
        raise models.UsageError(
            "there is no GPU here. On a CPU a patched model runs its original norms, so patching "
            "does not help and there is nothing to time."
        )
    torch.manual_seed(0)
    try:
        model = models.load(options.model, options.trust_remote_code, "cuda")
        result = measure(model, options)
    except torch.OutOfMemoryError:
        raise models.UsageError("out of GPU memory; lower --batch-size or --length.") from None
    print(json.dumps(result, indent=2) if options.json else render(result))
    return 0


def measure(model: nn.Module, options: argparse.Namespace) -> dict[str, Any]:
    """Times forward, backward and AdamW, with the model's head."""
    dtype = torch.bfloat16 if options.precision == "bf16-true" else torch.float32
    model.to(dtype).train()
    inputs = example_inputs(model, options.batch_size, options.length)
    device = next(model.parameters()).device
    patched = patch(timing.twin(model))
    variants = {
        "stock": model,
        "patched": patched,
        "ceiling": timing.without_norms(timing.twin(model)),
    }
    if options.compile:
        variants = {name: timing.compile_blocks(variant) for name, variant in variants.items()}
    mixed = options.precision == "bf16-mixed"
    losses = {}
    try:
        for name in ("stock", "patched"):
            torch.manual_seed(0)
            losses[name] = loss_of(variants[name], inputs, mixed).item()
    except (TypeError, ValueError, IndexError) as error:
        raise models.UsageError(f"the model does not run on generated inputs: {error}") from None

    # The optimizer steps a spare copy of the weights: without norms the gradients may overflow,
    # and a GPU multiplies the resulting NaNs faster than it does numbers.
    spare = [parameter.detach().clone() for parameter in model.parameters()]
    optimizer = torch.optim.AdamW(spare, fused=True)
    pairs = list(zip(model.parameters(), spare, strict=True))

    def step(variant: nn.Module) -> None:
        loss_of(variant, inputs, mixed).backward()
        for parameter, copy in pairs:
            copy.grad, parameter.grad = parameter.grad, None
        optimizer.step()
        optimizer.zero_grad()

    steps = {name: functools.partial(step, variant) for name, variant in variants.items()}
    with tqdm(total=len(steps) * (1 + options.rounds), disable=None, leave=False) as bar:
        timing.interleaved(steps, 1, repeats=3, tick=bar.update)
        times = timing.interleaved(steps, options.rounds, tick=bar.update)
    unused = sum(copy.nbytes for copy in spare)
    peaks = {
        name: timing.peak_bytes(steps[name]) - unused for name in steps if device.type == "cuda"
    }
    settings = ("model", "batch_size", "precision", "compile")
    has_tokens = any(name in inputs for name in ("input_ids", "labels", "decoder_input_ids"))
    return {
        **{name: getattr(options, name) for name in settings},
        "length": options.length if has_tokens else None,
        "environment": timing.environment(),
        "report": report(patched).summary,
        "milliseconds": {name: 1e3 * value for name, value in times.items()},
        "peak_gib": {name: value / 2**30 for name, value in peaks.items()},
        "loss": losses,
        "loss_difference": abs(losses["patched"] - losses["stock"]),
        "speedup": times["stock"] / times["patched"],
        "helps": times["stock"] / times["patched"] >= NOISE,
    }


def example_inputs(model: Any, batch_size: int, length: int) -> dict[str, Tensor]:
    """Random values for the model's main input, and labels if it predicts tokens."""
    config, like = model.config, next(model.parameters())
    accepted = inspect.signature(model.forward).parameters
    text = config.get_text_config()

    def tokens() -> Tensor:
        limits = [
            getattr(text, f"max_{kind}", None)
            for kind in ("target_positions", "position_embeddings")
        ]
        if length > (limit := next(filter(None, limits), length)):
            raise models.UsageError(f"--length is {length}, but the model takes at most {limit}.")
        return torch.randint(3, text.vocab_size, (batch_size, length), device=like.device)

    def noise(*shape: int) -> Tensor:
        return torch.randn(batch_size, *shape, device=like.device, dtype=like.dtype)

    name = model.main_input_name
    if name == "input_ids":
        inputs = {name: tokens()}
    elif name == "pixel_values":
        size = getattr(config, "image_size", 224)
        sizes = (size, size) if isinstance(size, int) else size
        inputs = {name: noise(getattr(config, "num_channels", 3), *sizes)}
    elif name == "input_features" and hasattr(config, "num_mel_bins"):
        inputs = {name: noise(config.num_mel_bins, 2 * config.max_source_positions)}
    else:
        raise models.UsageError(f"cannot make up a value for the model's input `{name}`.")

    if "labels" in accepted and model.get_output_embeddings() is not None:
        inputs["labels"] = tokens()
    elif config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens()
    if "use_cache" in accepted:
        inputs["use_cache"] = False  # type: ignore[assignment]
    return inputs


def loss_of(model: nn.Module, inputs: dict[str, Tensor], mixed: bool) -> Tensor:
    with torch.autocast(next(model.parameters()).device.type, torch.bfloat16, mixed):
        output = model(**inputs)
    return output.loss if "labels" in inputs else output[0].float().square().mean()


def render(result: dict[str, Any]) -> str:
    times, peaks = result["milliseconds"], result["peak_gib"]
    length = f", length {result['length']}" if result["length"] else ""
    lines = [
        "{model}: batch {batch_size}{}, {precision}, random weights".format(length, **result),
        ", ".join(f"{name} {value}" for name, value in result["environment"].items()),
        result["report"],
        "",
        f"{'':24}{'ms a step':>10}{'speed':>8}{'peak GiB':>10}",
    ]
    for name, label in (("stock", ""), ("patched", ""), ("ceiling", " (no norms)")):
        speed, peak = times["stock"] / times[name], peaks.get(name, float("nan"))
        lines.append(f"{name + label:24}{times[name]:10.1f}{speed:7.2f}x{peak:10.2f}")
    lines += [
        "",
        f"The loss differs by {result['loss_difference']:.1e}, of {result['loss']['stock']:.4g}.",
    ]
    if result["helps"]:
        lines.append(f"Patching makes this step {result['speedup']:.2f} times as fast.")
    else:
        lines.append("Patching does not help here: the step is no faster than stock.")
    return "\n".join(lines)
