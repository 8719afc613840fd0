"""What a user pays besides the kernels: start-up, `generate`, growth over time and with size."""

from __future__ import annotations

import argparse
import functools
import gc
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from typing import Any

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

import normswap
from benchmarks import baseline, store
from benchmarks.models import MODELS, ROWS, Model
from benchmarks.profiler import gpu_microseconds
from benchmarks.step import Step
from normswap import functional
from normswap.cli import timing

BF16 = torch.bfloat16


def first_step_here(patched: bool) -> None:
    """Patching and one step of Qwen3-0.6B, in a process that has run nothing yet."""
    model = ROWS[0].build()
    step = Step(model, ROWS[0], ROWS[0].inputs(), {})
    print("ready", flush=True)
    os.environ["TRITON_CACHE_DIR"] = input()
    print(timing.seconds(lambda: (patched and normswap.patch(model), step())), flush=True)


def first_step() -> dict[str, Any]:
    """The processes start together, and then take their step one at a time."""
    variants = {"stock": "stock", "ours, cold cache": "ours", "ours, warm cache": "ours"}
    command = [sys.executable, "-m", "benchmarks.overheads", "--first-step"]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    rounds = [
        {name: subprocess.Popen([*command, which], **pipes) for name, which in variants.items()}
        for _ in range(3)
    ]
    for process in [process for processes in rounds for process in processes.values()]:
        process.stdout.readline()
    seconds: dict[str, list[float]] = {name: [] for name in variants}
    for processes in rounds:
        with tempfile.TemporaryDirectory() as cache:
            for name, process in processes.items():
                seconds[name].append(round(float(process.communicate(cache)[0]), 2))
    return {"seconds": seconds}


def generate() -> dict[str, Any]:
    """Milliseconds per token at batch 1."""
    row, tokens = {}, 8
    models = {"SmolLM2-135M": MODELS["SmolLM2-135M small"], "GPT-2": Model("gpt2", (), {})}
    for name, recipe in models.items():
        stock = recipe.build(BF16, transformers.AutoModelForCausalLM, use_cache=True).eval()
        prompt = torch.randint(3, 1000, (1, 32), device="cuda")
        options = {"min_new_tokens": tokens, "max_new_tokens": tokens, "pad_token_id": 0}
        variants = {"stock": stock, "ours": normswap.patch(timing.twin(stock))}
        if before := baseline.package():
            variants["before"] = before.patch(timing.twin(stock))
        steps = {n: functools.partial(m.generate, prompt, **options) for n, m in variants.items()}
        timing.interleaved(steps, 1)
        row[name] = {
            n: round(1e3 * t / tokens, 2) for n, t in timing.interleaved(steps, 15).items()
        }
    return row


def scaling() -> dict[str, Any]:
    """Time and scratch memory of one LayerNorm, forward plus backward, at ten times the rows."""
    weight, bias = [torch.randn(1024, dtype=BF16, device="cuda").requires_grad_() for _ in range(2)]

    def step(x: torch.Tensor, dy: torch.Tensor) -> Any:
        y = functional.layer_norm(x, weight, bias, kernel="triton")
        return y, torch.autograd.grad(y, (x, weight, bias), dy)

    steps, scratch = {}, {}
    for rows in (65_536, 655_360):
        x, dy = [torch.randn(rows, 1024, dtype=BF16, device="cuda") for _ in range(2)]
        steps[str(rows)] = functools.partial(step, x.requires_grad_(), dy)
        gc.collect()
        before = torch.cuda.memory_allocated()
        scratch[str(rows)] = timing.peak_bytes(steps[str(rows)]) - before - 2 * x.nbytes
    times = {rows: round(us, 1) for rows, us in gpu_microseconds(steps).items()}
    return {"microseconds": times, "scratch_bytes": scratch}


def soak() -> dict[str, Any]:
    """2,000 steps of one Qwen3 layer at random lengths, sampled three times."""
    from normswap.launch.compile import _compile

    model = MODELS["Qwen3-0.6B"].build(torch.float32, num_hidden_layers=1, vocab_size=1000)
    normswap.patch(model)
    lengths, samples = random.Random(0), {}
    for step in range(1, 2001):
        ids = torch.randint(1000, (4, lengths.randint(16, 2048)), device="cuda")
        # cuDNN's attention makes a new plan for each length, which takes 0.1 s.
        with torch.autocast("cuda", BF16), sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            model(ids).last_hidden_state.square().mean().backward()
        del ids
        if step in (100, 1000, 2000):
            samples[step] = {
                "allocated_bytes": torch.cuda.memory_allocated(),
                "peak_host_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
                "kernels": _compile.cache_info().misses,
            }
    return {"after_step": samples}


def elementwise() -> dict[str, Any]:
    """Microseconds for 2²⁷ elements."""
    row = {}
    for dtype in (torch.float32, BF16):
        x = torch.empty(2**27, dtype=dtype, device="cuda")
        for name, ours in (("normal_", functional.normal_), ("logit_", functional.logit_)):
            steps = {"refill": x.uniform_, "ours": functools.partial(ours, x, kernel="triton")}
            steps |= {"refill again": x.uniform_, "aten": getattr(x, name)}
            times = gpu_microseconds(steps)
            row[f"{name} {str(dtype)[6:]}"] = {
                key: round(times[key], 1) for key in ("ours", "aten")
            }
    return row


def start_up() -> dict[str, Any]:
    """Milliseconds for `import normswap` after torch, and to patch a 70B Llama on meta."""
    code = "import torch; from time import time; t = time(); import normswap; print(time() - t)"
    seconds = float(subprocess.check_output([sys.executable, "-c", code]))
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(num_hidden_layers=80, **sizes)
        )
    start = time.perf_counter()
    normswap.patch(model)
    return {"import": round(1e3 * seconds, 1), "patch": round(1e3 * (time.perf_counter() - start))}


def main() -> None:
    parts = {f.__name__: f for f in (start_up, first_step, generate, scaling, elementwise, soak)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--first-step", choices=["stock", "ours"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.first_step:
        return first_step_here(options.first_step == "ours")
    for name in options.only:
        store.save(name, [row := parts[name]()])
        print(name, row, flush=True)


if __name__ == "__main__":
    main()
