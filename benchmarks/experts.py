"""Mixtures of experts: backbones beside their peers, and each kernel beside a copy of its bytes."""

from __future__ import annotations

import argparse
import functools
import re
import statistics
import textwrap
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

import normswap
from benchmarks import parallel, store
from benchmarks.models import Model, Row, variant
from benchmarks.profiler import beside_floor, kernel_microseconds
from benchmarks.step import FLOOR, Step
from normswap.cli import liger, timing
from normswap.experts import launcher
from normswap.experts.gate import ExpertGate, GateNumbers
from normswap.experts.routing import route
from normswap.spec import Kernel

BF16 = torch.bfloat16
_QWEN = {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
_QWEN |= {"moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
MODELS = {
    "Qwen3-30B-A3B, 4 layers": Model(
        "qwen3_moe", (2, 4096), {**_QWEN, "num_hidden_layers": 4, "norm_topk_prob": True}
    ),
    "gpt-oss-20b, 2 layers": Model(
        "gpt_oss", (8, 1024), {"num_hidden_layers": 2, "num_local_experts": 32}
    ),
}
_QWEN3, _GPT_OSS = [Row(name, model.batch) for name, model in MODELS.items()]
ROWS = [_QWEN3, *[_QWEN3._replace(precision=p) for p in ("LoRA", "LoRA in fp16")], _GPT_OSS]
VARIANTS = ("stock", "compiled", "Liger", "ours")


def build(row: Row) -> nn.Module:
    """With "LoRA", adapters of rank 16 are on the attention and on both stacks of experts."""
    model = MODELS[row.name].build(row.dtype, use_cache=False)
    if "LoRA" not in row.precision:
        return model
    import peft

    model.gradient_checkpointing_enable({"use_reentrant": False})
    config = peft.LoraConfig(
        r=16,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    )
    model = peft.get_peft_model(model, config).get_base_model().train()
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(parameter, std=0.01)
    return model


def _liger_without_experts(model: nn.Module) -> tuple[nn.Module, Any]:
    model = timing.twin(model)
    return model, liger.Patch(model, fused_linear_cross_entropy=False, swiglu=False).active


def prepare_model(row: Row, without: str) -> Callable[[], dict[str, Any]]:
    torch.manual_seed(0)
    # Users' compiled code gives up after PyTorch's default number of recompilations.
    torch._dynamo.config.recompile_limit = 8
    model, inputs, dy = build(row), MODELS[row.name].inputs(row.dtype), {}
    steps, failures = {}, {}
    for label in [label for label in VARIANTS if not re.search(without, label)]:
        makers = [functools.partial(variant, name=label)]
        for make in makers + [_liger_without_experts] * (label == "Liger"):
            try:
                changed, context = make(model)
                step = Step(changed, row, inputs, dy, context)
                for _ in range(3):
                    step()
            except Exception as error:
                if label in ("stock", "ours"):
                    raise
                lines = str(error).strip().splitlines() or [""]
                failures[label] = f"{type(error).__name__}: {lines[-1].strip()[:200]}"
                print(row.label, label, failures[label], flush=True)
            else:
                steps[label] = step
                break
    torch.cuda.empty_cache()

    def measure() -> dict[str, Any]:
        for step in steps.values():
            step()
        wall, runs = timing.interleaved(steps, 5), kernel_microseconds(steps, rounds=3)
        gpu = {label: statistics.median(r.total() for r in each) for label, each in runs.items()}
        gpu["floor"] = sum(us for name, us in runs["ours"][0].items() if FLOOR.search(name))
        others = Counter[str]()
        for name, us in runs["ours"][0].items():
            others[name[:90]] += 0 if FLOOR.search(name) else us
        result = {
            "milliseconds": {label: round(1e3 * value, 2) for label, value in wall.items()},
            "gpu_milliseconds": {label: round(us / 1e3, 2) for label, us in gpu.items()},
            "peak_gib": {k: round(timing.peak_bytes(s) / 2**30, 2) for k, s in steps.items()},
            "failures": failures,
            "summary": normswap.report(steps["ours"].model).summary,
            "our_largest_other_kernels": {n: round(t / 1e3, 2) for n, t in others.most_common(8)},
        }
        print(row.label, *result.values(), sep="\n  ", flush=True)
        return {"row": row.label, **result}

    return measure


class Sizes(NamedTuple):
    width: int
    inner: int
    experts: int
    choices: int
    gate: ExpertGate
    tokens: int = 8192


_CLAMPED = GateNumbers(1.702, 1.0, gate_high=7.0, up_low=-7.0, up_high=7.0)
SIZES = {
    "Qwen3": Sizes(2048, 768, 128, 8, ExpertGate("halves", "silu")),
    "gpt-oss": Sizes(2880, 2880, 32, 4, ExpertGate("interleaved", "silu", False, _CLAMPED)),
    "Qwen2's shared expert": Sizes(3584, 0, 1, 1, ExpertGate("halves", "silu")),
}


class Case(NamedTuple):
    """A launch in a training step, with the operands that it has besides the usual ones."""

    sizes: str
    launch: str
    operands: str = ""


CASES = [
    *[Case("Qwen3", "collect", more) for more in ("", "more")],
    Case("Qwen3", "spread"),
    *[Case("Qwen3", "gate", f"weights{more}") for more in ("", " more")],
    *[Case("Qwen3", "gate_backward", f"weights dweights{m}") for m in ("", " more more_y")],
    *[Case("gpt-oss", name) for name in ("spread", "collect", "per_expert")],
    *[Case("gpt-oss", name, "bias") for name in ("gate", "gate_backward")],
    Case("gpt-oss", "collect", "weights bias"),
    Case("gpt-oss", "spread", "weights dweights x bias"),
    Case("Qwen2's shared expert", "collect", "weights"),
    Case("Qwen2's shared expert", "spread", "weights dweights x"),
]


def prepare_kernel(case: Case) -> Callable[[], dict[str, Any]]:
    """The tokens choose their experts at random."""
    width, inner, count, choices, gate, tokens = SIZES[case.sizes]
    rows, name = tokens * choices, case.launch.removesuffix("_backward")
    random = functools.partial(torch.randn, device="cuda", dtype=BF16)
    picked = torch.rand(tokens, count, device="cuda").topk(choices)
    routing, weights = route(picked.indices, picked.values.to(BF16), count)
    wide = (rows, 2 * inner if name in ("gate", "per_expert") else width)
    shapes = {
        "spread": {"out": wide, "y": (tokens, width)},
        "collect": {"out": (tokens, width), "x": wide},
        "gate": {"out": (rows, inner), "x": wide},
        "gate_backward": {"out": wide, "x": wide, "y": (rows, inner)},
        "per_expert": {"x": wide},
    }[case.launch]
    optional = {"x": wide, "more": wide, "more_y": (rows, inner), "bias": (count, wide[1])}
    shapes |= {key: shape for key, shape in optional.items() if key in case.operands.split()}
    tensors = {key: random(shape) for key, shape in shapes.items()}
    source = random(sum(tensor.numel() for tensor in tensors.values()) // 2)
    copy = torch.empty_like(source)
    sizes = (rows, inner, gate) if name == "gate" else (tokens, width, choices)
    tensors |= routing._asdict() if count > 1 else {}
    tensors |= {"weights": weights} if "weights" in case.operands else {}
    if "dweights" in case.operands:
        tensors["dweights"] = launcher.shares(weights, sizes[1])

    def ours() -> None:
        if name == "per_expert":
            launcher.sum_per_expert(Kernel.TRITON, tensors["x"], routing.ends)
        else:
            launcher.launch(name, Kernel.TRITON, sizes, **tensors)

    ours()
    steps = {"floor": lambda: [copy.copy_(source) for _ in range(4)]}
    steps["ours"] = lambda: [ours() for _ in range(4)]
    return lambda: beside_floor(case._asdict(), steps, 4)


def prepare(job: Row | Case, without: str) -> Callable[[], dict[str, Any]]:
    return prepare_kernel(job) if isinstance(job, Case) else prepare_model(job, without)


def table() -> str:
    """For the manual: GPU milliseconds, with the peak of memory in GiB."""
    results = store.load("experts")
    lines = [["model, batch", *VARIANTS[:-1], "normswap", "times stock"], ["---"] * 6]
    shares, notes = [], []
    for row in results["rows"]:
        if "launch" in row:
            shares.append(row["microseconds"]["floor"] / row["microseconds"]["ours"])
            continue
        gpu, cells = row["gpu_milliseconds"], dict.fromkeys(VARIANTS, "")
        cells |= dict.fromkeys(row["failures"], "did not run")
        cells |= {label: f"{gpu[label]:.1f} ({gib:.1f})" for label, gib in row["peak_gib"].items()}
        for label in row["failures"]:
            cells[label] += "†" * (label in gpu)
        lines.append([row["row"], *cells.values(), f"{gpu['stock'] / gpu['ours']:.2f}"])
    if any("†" in cell for line in lines for cell in line):
        notes.append("† Without Liger's own fused experts.")
    (_, card), *versions = results["environment"].items()
    notes.append(f"Each kernel reaches {min(shares):.0%} to {max(shares):.0%} of a copy's speed.")
    notes.append(", ".join([card, *[f"{k} {v}" for k, v in versions if k != "before"]]) + ".")
    body = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return f"{body}\n\n{textwrap.fill(' '.join(notes), 100, break_on_hyphens=False)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--without", default="^$", help="a pattern for peers to leave out")
    parser.add_argument("--only", help="a pattern for the cases to print, without saving them")
    options = parser.parse_args()
    run = functools.partial(prepare, without=options.without)
    order = [row.label for row in ROWS] + [str(case._asdict()) for case in CASES]

    def place(row: dict[str, Any]) -> int:
        return order.index(row.get("row") or str({key: row[key] for key in Case._fields}))

    jobs = [job for job in [*ROWS, *CASES] if re.search(options.only or "", str(job))]
    rows = sorted(parallel.run(run, jobs, workers=6), key=place)
    if not options.only:
        store.save("experts", rows)


if __name__ == "__main__":
    main()
