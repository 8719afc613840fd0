"""What replay costs, on Qwen3-1.7B with LoRA: seconds at the start, and reserved memory."""

from __future__ import annotations

import argparse
import gc
import random
from typing import Any
from unittest import mock

import peft
import torch
from torch import nn

import normswap
from benchmarks import store
from benchmarks.models import MODELS
from normswap.cli import timing
from normswap.replay import capture

PASSES, SHAPES = 4, 1000
LARGEST = (4, 512)


def build(layers: int, replay: bool) -> nn.Module:
    sizes = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": layers}
    model = MODELS["Qwen3-0.6B"].build(torch.bfloat16, **sizes, vocab_size=1024)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    lora = peft.LoraConfig(r=16, lora_dropout=0.05, target_modules="all-linear")
    return normswap.patch(peft.get_peft_model(model, lora).train(), replay=replay)


def step(model: nn.Module, shape: tuple[int, int]) -> None:
    with torch.autocast("cuda", torch.bfloat16):
        hidden = model(torch.randint(1024, shape, device="cuda"))[0]
    hidden.sum().backward()


def require_replayed(model: nn.Module) -> None:
    for entry in normswap.report(model).sites:
        if entry.computes == "replay" and entry.reason:
            raise RuntimeError(f"a block was not replayed: {entry.reason}")


def start() -> dict[str, Any]:
    """Seconds for each of the first passes, once a shallow model has compiled the kernels."""
    step(build(2, replay=False), LARGEST)
    seconds = {}
    for variant in ("ours", "replay"):
        model = build(28, variant == "replay")
        passes = [timing.seconds(lambda m=model: step(m, LARGEST)) for _ in range(PASSES)]
        seconds[variant] = [round(each, 3) for each in passes]
    require_replayed(model)
    return {"seconds": seconds}


# Every shape is replayed, also if other work keeps the GPU busy.
@mock.patch.object(capture.Timer, "least", lambda timer: 0.0)
def memory() -> dict[str, Any]:
    """Reserved GiB of four layers, after a tenth of the shapes and after all. None comes twice."""
    every = [(batch, n) for batch in range(1, LARGEST[0] + 1) for n in range(16, LARGEST[1] + 1)]
    shapes, reserved = random.Random(0).sample(every, SHAPES), {}
    for variant in ("ours", "replay"):
        gc.collect()
        torch.cuda.empty_cache()
        model, found = build(4, variant == "replay"), []
        for shape in shapes:
            step(model, shape)
            found.append(round(torch.cuda.memory_reserved() / 2**30, 3))
        reserved[variant] = [found[SHAPES // 10 - 1], found[-1]]
        require_replayed(model)
        block = sum(p.nbytes for p in model.get_base_model().layers[0].parameters())
        del model
    sizes = {"block_gib": block, "activations_gib": _activations()}
    return {"reserved_gib": reserved} | {name: round(n / 2**30, 3) for name, n in sizes.items()}


def _activations() -> int:
    """The most bytes that a step of one layer holds besides the weights, at the largest shape."""
    model = build(1, replay=False)
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step(model, LARGEST)
    return torch.cuda.max_memory_allocated() - before


def main() -> None:
    parts = {"start": start, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    # cuDNN's attention plans anew for each length.
    torch.backends.cuda.enable_cudnn_sdp(False)
    for name in parser.parse_args().only:
        print(row := {"part": name, **parts[name]()}, flush=True)
        store.update("replay", row, ("part",))


if __name__ == "__main__":
    main()
