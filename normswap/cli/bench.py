"""`normswap bench`: a whole training step of the user's model, stock against patched."""

from __future__ import annotations

import argparse
import contextlib
import json
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from tqdm import tqdm

from normswap import machine
from normswap.cli import (
    checkpointing,
    folders,
    hub_kernels,
    inputs,
    liger,
    models,
    peft,
    quantization,
    replaying,
    timing,
)
from normswap.cli.advice import NOISE, advise
from normswap.cli.errors import UsageError, explain
from normswap.swap.patching import patch
from normswap.swap.reporting import report

_AUTOCAST = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
_GRAPHS = 256
"""How many graphs Dynamo may keep for one function. Beyond that, it runs the function eagerly."""
_UNCHECKPOINTED = "patched_no_checkpointing"


@dataclass(frozen=True)
class Job:
    """The options that say what is timed."""

    model: str
    batch_size: int
    length: int
    precision: str
    rounds: int
    compile: bool = False
    lora: bool = False
    checkpointing: bool = False
    recompute: bool = False
    replay: bool | None = None
    unpad: bool | None = None
    liger: bool = False
    lora_dropout: float = 0.0
    min_length: int | None = None
    four_bit: bool = False

    def __post_init__(self) -> None:
        if self.lora_dropout and not self.lora:
            raise UsageError("--lora-dropout is the dropout of LoRA's adapters; add --lora.")
        if self.min_length and self.min_length > self.length:
            raise UsageError(f"--min-length is {self.min_length}, above --length {self.length}.")

    @classmethod
    def of(cls, options: argparse.Namespace) -> Job:
        names = {one.name for one in fields(cls)}
        given = {name: value for name, value in vars(options).items() if name in names}
        return cls(**(given | {"lora": True} if given.get("four_bit") else given))

    @property
    def autocast(self) -> torch.dtype | None:
        return _AUTOCAST.get(self.precision)

    @property
    def eager(self) -> str:
        """The name of the patched variant that is not compiled."""
        return "patched_eager" if self.compile else "patched"

    @property
    def weights(self) -> torch.dtype:
        """Frozen weights need no copy in fp32."""
        if self.precision == "bf16-true":
            return torch.bfloat16
        return self.autocast if self.lora and self.autocast else torch.float32


@dataclass
class Variant:
    """`context` is what must be in force while `model` runs."""

    model: nn.Module
    context: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext


class Variants(NamedTuple):
    by_name: dict[str, Variant]
    hub: hub_kernels.Status


class Training:
    """Forward, backward and AdamW, for variants that share the parameters of `model`.

    The optimizer steps a spare copy of the weights: without norms the gradients may overflow,
    and a GPU multiplies the resulting NaNs faster than it does numbers.
    """

    def __init__(self, model: nn.Module, job: Job) -> None:
        if job.min_length:
            self.batches = inputs.varied_batches(model, job.batch_size, job.min_length, job.length)
        else:
            self.batches = [inputs.example_inputs(model, job.batch_size, job.length)]
        self.autocast = job.autocast
        self.trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.spare = [parameter.detach().clone() for parameter in self.trained]
        self.optimizer = torch.optim.AdamW(self.spare, fused=True)
        self.device = self.trained[0].device.type

    def loss(self, model: nn.Module, batch: int = 0) -> Tensor:
        with torch.autocast(self.device, self.autocast, enabled=self.autocast is not None):
            return inputs.loss(model, self.batches[batch])

    def steps_of(self, variant: Variant) -> timing.Step:
        """One step on each batch, so that every timing covers the same lengths."""
        scaler = torch.amp.GradScaler(self.device, 2.0**10, enabled=self.autocast is torch.float16)

        def steps() -> None:
            for batch in range(len(self.batches)):
                self._step(variant, scaler, batch)

        return steps

    def nudge_weights(self) -> None:
        """Unpadding starts once a step has changed the weights, and ours leave them as they are."""
        with torch.no_grad():
            for parameter in self.trained:
                parameter.mul_(1 - 2**-7)

    def _step(self, variant: Variant, scaler: torch.amp.GradScaler, batch: int) -> None:
        with variant.context():
            scaler.scale(self.loss(variant.model, batch)).backward()
        for parameter, copy in zip(self.trained, self.spare, strict=True):
            copy.grad, parameter.grad = parameter.grad, None
        # Not `scaler.step`, with which a variant that overflows would skip the optimizer's work.
        scaler.unscale_(self.optimizer)
        self.optimizer.step()
        scaler.update()
        self.optimizer.zero_grad()


def run(options: argparse.Namespace) -> int:
    Job.of(options)  # Options that contradict each other are refused before anything is loaded.
    folders.require_transformers_model(options.model, "time")
    models.load_config(options.model, options.trust_remote_code)
    if problem := machine.why_gpu_is_unusable():
        raise UsageError(f"{problem}.")
    if not torch.cuda.is_available():
        raise UsageError(
            "there is no GPU here. On a CPU a patched model runs its original norms, so patching "
            "does not help and there is nothing to time."
        )
    torch.manual_seed(0)
    try:
        if options.four_bit:
            model = models.load_without_weights(options.model, options.trust_remote_code)
        else:
            model = models.load(options.model, options.trust_remote_code, "cuda")
        result = measure(model, options)
    except torch.OutOfMemoryError:
        raise UsageError("out of GPU memory; lower --batch-size or --length.") from None
    print(json.dumps(result, indent=2) if options.json else render(result))
    return 0


def prepare(model: Any, job: Job) -> nn.Module:
    """Sets `model` up for the job, in place."""
    model.to(job.weights)
    if job.four_bit:
        quantization.to_4bit(model, job.weights, "cuda" if torch.cuda.is_available() else "cpu")
    if job.lora:
        model = peft.add_lora(model, in_fp32=job.autocast is not None, dropout=job.lora_dropout)
    if job.checkpointing:
        checkpointing.turn_on(model)
    return model.train()


def build_variants(model: nn.Module, job: Job) -> Variants:
    """With `job.compile`, the first three are compiled, and the eager ones get other names."""
    if job.compile and not timing.blocks(model):
        raise UsageError("--compile compiles repeated blocks with norms, and this model has none.")
    compiled = ["stock", "patched", "ceiling"]
    names = compiled + ["stock_eager", "patched_eager"] * job.compile + ["liger"] * job.liger
    names += ["replayed"] * bool(job.replay)
    variants = {name: Variant(timing.twin(model)) for name in names}
    hub = hub_kernels.turn_on([variant.model for variant in variants.values()])
    for name, variant in variants.items():
        if name.startswith(("patched", "replayed")):
            # Beside the variant that is replayed, the others are not.
            replay = name == "replayed" if job.replay else job.replay
            patch(variant.model, recompute=job.recompute, replay=replay, unpad=job.unpad)
        elif name == "ceiling":
            timing.without_norms(variant.model)
        elif name == "liger":
            variant.context = liger.Patch(variant.model).active
        if job.compile and name in compiled:
            timing.compile_blocks(variant.model)
    return Variants(variants, hub)


def measure(model: nn.Module, options: argparse.Namespace) -> dict[str, Any]:
    """Times forward, backward and AdamW, with the model's head."""
    job = Job.of(options)
    # The variants and their shapes all count against one limit, which is 8 by default.
    with torch.compiler.config.patch(recompile_limit=_GRAPHS):  # type: ignore[attr-defined]
        return _measure(model, job)


def _measure(model: nn.Module, job: Job) -> dict[str, Any]:
    model = prepare(model, job)
    training = Training(model, job)
    variants, hub = build_variants(model, job)
    losses = {
        name: _first_loss(name, variant, training)
        for name, variant in variants.items()
        if name in ("stock", "patched", "liger")
    }
    times, peaks = _time(variants, training, job)
    advice = advise(times, peaks)
    if job.replay:
        replay = replaying.measured(variants["replayed"].model, times["replayed"], times[job.eager])
    else:
        replay = replaying.taken(variants[job.eager].model)
    trade = ""
    if job.checkpointing:
        name = "replayed" if job.replay else job.eager
        trade = _try_without_checkpointing(variants[name], peaks.get(name), training, job)
    return {
        **{name: value for name, value in vars(job).items() if name != "rounds"},
        "length": job.length if inputs.has_tokens(training.batches[0]) else None,
        "environment": timing.environment(),
        "hub_kernels": hub._asdict(),
        "report": report(variants["patched"].model).summary,
        "milliseconds": times,
        "peak_gib": peaks,
        "loss": losses,
        "loss_difference": abs(losses["patched"] - losses["stock"]),
        "speedup": times["stock"] / times["patched"],
        "helps": times["stock"] / times["patched"] >= NOISE,
        "advice": advice._asdict(),
        "replay_advice": replay,
        "checkpointing_advice": trade,
    }


def _time(
    variants: dict[str, Variant], training: Training, job: Job
) -> tuple[dict[str, float], dict[str, float]]:
    """Each variant's milliseconds a step, and on a GPU its peak in GiB."""
    steps = {name: training.steps_of(variant) for name, variant in variants.items()}
    if job.min_length and job.unpad is not False:
        for name in sorted({job.eager, "replayed", _UNCHECKPOINTED} & steps.keys()):
            steps[name]()
        training.nudge_weights()
    with tqdm(total=len(steps) * (1 + job.rounds), disable=None, leave=False) as bar:
        pools = {}
        for name, step in steps.items():
            pools[name] = timing.warm_up(step)
            bar.update()
        times = timing.interleaved(steps, job.rounds, tick=bar.update)
    unused = sum(copy.nbytes for copy in training.spare)
    peaks = {
        name: (timing.peak_bytes(step) + pools[name] - unused) / 2**30
        for name, step in steps.items()
        if training.device == "cuda"
    }
    return {name: 1e3 * value / len(training.batches) for name, value in times.items()}, peaks


def _try_without_checkpointing(
    patched: Variant, peak: float | None, training: Training, job: Job
) -> str:
    """It comes last, since it may not fit, and takes turns with `patched` alone."""
    checkpointing.turn_off(model := timing.twin(patched.model))
    try:
        times, peaks = _time({"with": patched, _UNCHECKPOINTED: Variant(model)}, training, job)
    except torch.OutOfMemoryError:
        return "Without checkpointing, the patched step runs out of GPU memory."
    speed = times["with"] / times[_UNCHECKPOINTED]
    line = f"Without checkpointing, the patched step is {speed:.2f} times as fast"
    memory = f", in {peaks[_UNCHECKPOINTED]:.2f} GiB against {peak:.2f}" if peak else ""
    return f"{line}{memory}."


def _first_loss(name: str, variant: Variant, training: Training) -> float:
    torch.manual_seed(0)
    try:
        with variant.context():
            return training.loss(variant.model).item()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise explain(f"the {name} model does not run on generated inputs", error) from None


def render(result: dict[str, Any]) -> str:
    times, peaks = result["milliseconds"], result["peak_gib"]
    settings = [f"batch {result['batch_size']}"]
    if result["min_length"]:
        span = f"{result['min_length']} to {result['length']}"
        settings.append(f"lengths {span} in {inputs.VARIED_BATCHES} batches")
    elif result["length"]:
        settings.append(f"length {result['length']}")
    settings += [result["precision"], *[f"LoRA of rank {peft.RANK}"] * result["lora"]]
    settings += ["4-bit weights"] * result["four_bit"]
    settings += [f"dropout {result['lora_dropout']:g}"] if result["lora_dropout"] else []
    settings += [name for name in ("checkpointing", "recompute") if result[name]]
    lines = [
        f"{result['model']}: {', '.join(settings)}, random weights",
        ", ".join(f"{name} {value}" for name, value in result["environment"].items()),
        result["hub_kernels"]["note"],
        result["report"],
        "",
        f"{'':24}{'ms a step':>10}{'speed':>8}{'peak GiB':>10}",
    ]
    how = ", compiled" if result["compile"] else ""
    labels = {"stock_eager": "stock", "patched_eager": "patched"}
    labels |= {"stock": f"stock{how}", "patched": f"patched{how}"}
    labels |= {"replayed": "patched, replayed"}
    labels |= {"liger": "Liger", "ceiling": f"no norms{how}"}
    stock = times.get("stock_eager", times["stock"])
    for name in [name for name in labels if name in times]:
        speed, peak = stock / times[name], peaks.get(name, float("nan"))
        lines.append(f"{labels[name]:24}{times[name]:10.1f}{speed:7.2f}x{peak:10.2f}")
    lines += [
        "",
        f"The loss differs by {result['loss_difference']:.1e}, of {result['loss']['stock']:.4g}.",
        *filter(None, [result["replay_advice"], result["checkpointing_advice"]]),
        result["advice"]["line"],
    ]
    return "\n".join(lines)
