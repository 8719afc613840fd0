"""One peer's figures for one job.

A single `train` warms up, runs the timed steps, and runs two more batches under the profiler.
A second `train` on the same model can lose autocast, because accelerate takes it for prepared.
"""

from __future__ import annotations

import functools
import gc
import statistics
import time
from collections.abc import Generator, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch._dynamo.utils import counters

import normswap
from benchmarks import baseline, profiler
from benchmarks.job import batches, floor, in_trl
from benchmarks.job.data import DEVICE
from benchmarks.job.jobs import OPTIONS, Job
from benchmarks.job.stages import Link, Stage
from benchmarks.step import FLOOR
from normswap.cli import timing

_LIBRARIES = ("transformers", "trl", "peft", "accelerate", "lightning", "bitsandbytes")
_OWN_LIBRARIES = {"Liger": ("liger-kernel",), "Unsloth": ("unsloth", "unsloth_zoo")}


def measure(job: Job, peer: str, link: Link, folder: Path) -> None:
    """Tells `link` of each stage, and of the figures that it brought."""
    torch._dynamo.config.recompile_limit = 256
    # cuDNN's attention plans anew for each length.
    if job.multiple <= 8:
        torch.backends.cuda.enable_cudnn_sdp(False)
    plan, start = batches.plan(job), time.perf_counter()
    warm_up = batches.plan(job._replace(from_start=False)).warm_up
    _rehearse(build(job.shallow(), peer, warm_up, folder / "shallow"))
    seconds = round(time.perf_counter() - start, 1)
    link.finish(Stage.REHEARSED, versions=_versions(peer), rehearsal_seconds=seconds)

    run = build(job, peer, plan.batches, folder / "whole")
    torch.cuda.empty_cache()
    meter = _Meter(job, peer, plan, run, link)
    with meter.counting_captures():
        next(steps := meter.steps())
        run.train(after_step=functools.partial(next, steps, None))


def build(job: Job, peer: str, lengths: list[batches.Batch], folder: Path) -> Any:
    callbacks = [normswap.NormSwap(**OPTIONS[peer])] if peer in OPTIONS else []
    if peer == "before":
        callbacks = [baseline.package().NormSwap()]
    if job.trainer != "Lightning":
        return in_trl.Run(job, peer, lengths, callbacks, folder)
    # Unsloth's worker imports for itself, and has no use for this.
    from benchmarks.job import in_lightning

    return in_lightning.Run(job, peer, lengths, callbacks, folder)


def _rehearse(run: Any) -> None:
    run.train(after_step=lambda: None)
    # Libraries keep references to the model, whose memory would count towards the job's peak.
    if optimizer := getattr(run.trainer, "optimizer", None):
        optimizer.state.clear()
    for parameter in run.model.parameters():
        parameter.grad, parameter.data = None, parameter.data.new_empty(0)
    gc.collect()
    torch.cuda.empty_cache()


def _versions(peer: str) -> dict[str, str]:
    names = (*_LIBRARIES, *_OWN_LIBRARIES.get(peer, ()))
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in names}
    return {name: library.version for name, library in found.items() if library}


def _graphs() -> int:
    return counters["stats"]["unique_graphs"]


def _now() -> float:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


class _Meter:
    def __init__(self, job: Job, peer: str, plan: batches.Plan, run: Any, link: Link) -> None:
        self.job, self.peer, self.plan, self.run, self.link = job, peer, plan, run, link
        self.autocast: set[bool] = set()
        # The embedding is inside the model, and outside all that a peer fuses or compiles.
        run.model.get_input_embeddings().register_forward_pre_hook(self._note_autocast)
        self.ran_eagerly, self.captures = False, 0
        if peer == "compiled":
            block = timing.blocks(run.model)[-1]
            linear = next(module for module in block.modules() if isinstance(module, nn.Linear))
            linear.register_forward_pre_hook(self._note_eager)

    def counting_captures(self) -> Any:
        begin = torch.cuda.CUDAGraph.capture_begin

        def counted(*args: Any, **kwargs: Any) -> None:
            self.captures += 1
            begin(*args, **kwargs)

        return mock.patch.object(torch.cuda.CUDAGraph, "capture_begin", counted)

    def _note_eager(self, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self.ran_eagerly = True

    def _note_autocast(self, *_: Any) -> None:
        self.autocast.add(torch.is_autocast_enabled(DEVICE))

    def steps(self) -> Iterator[None]:
        """The whole measurement. Each `yield` lets the trainer take one optimizer step."""
        seconds = yield from self._train(len(self.plan.warm_up))
        if self.plan.warm_up:
            self._check_setup()
        # A full collection takes as long as a step, and would hit one peer and not another.
        gc.collect()
        if DEVICE == "cuda":
            torch.cuda.reset_peak_memory_stats()
        self.link.finish(
            Stage.WARM, warm_up_seconds=round(seconds, 1), warm_up_batches=len(self.plan.warm_up)
        )

        graphs, captures = _graphs(), self.captures
        turns, pools, reports = [], [], []
        for _ in range(self.job.turns):
            seconds = yield from self._train(self.job.turn)
            turns.append(round(1e3 * seconds / self.job.turn, 2))
            pools.append(round(timing.pool_bytes() / 2**30, 3))
            # A report tells only of the latest batch.
            if self.peer in OPTIONS and self.peer != "padded":
                reports.append(normswap.report(self.run.model))
            self.link.finish(Stage.TURN)
        self._check_setup()
        self.link.finish(
            Stage.TIMED,
            **self._times(turns),
            **self._training(),
            **(_memory(self.run.model) if DEVICE == "cuda" else {}),
            **(_shares(reports) if reports else {}),
            graphs_compiled_while_timed=_graphs() - graphs,
            graphs_captured_while_timed=self.captures - captures,
            turn_pool_gib=pools,
            pool_gib=pools[-1],
        )
        if DEVICE == "cuda" and self.plan.profiled:
            yield from self._profile()

    def _train(self, micro_batches: int) -> Generator[None, None, float]:
        """Returns the seconds that they took, from an idle device to an idle device."""
        start = _now()
        for _ in range(micro_batches // self.job.accumulation):
            yield
        return _now() - start

    def _profile(self) -> Iterator[None]:
        """Comes last, because the profiler slows every launch after its start."""
        count = len(self.plan.profiled)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self.link.finish(Stage.ARMED)
            profiler.mark()
            yield from self._train(count)
            profiler.mark()
            torch.cuda.synchronize()
            self.link.finish(Stage.PROFILED)
        self.link.finish(Stage.DONE, **_gpu_times(profile, count))

    def _check_setup(self) -> None:
        # Unsloth decides on autocast itself. Its row says what it chose.
        if self.autocast != {True} and self.peer != "Unsloth":
            raise RuntimeError("the model ran without autocast")
        if self.ran_eagerly:
            raise RuntimeError("a block that should be compiled ran eagerly")

    def _times(self, turns: list[float]) -> dict[str, Any]:
        """All but the total `seconds` are means for a micro-batch."""
        timed = self.run.batches[len(self.plan.warm_up) :][: len(self.plan.timed)]
        flops = statistics.fmean(floor.flops(self.job, self.run.model.config, b) for b in timed)
        return {
            "milliseconds": round(statistics.fmean(turns), 1),
            "turn_milliseconds": turns,
            "seconds": round(sum(turns) * self.job.turn / 1e3, 2),
            "tokens": round(statistics.fmean(map(sum, timed)), 1),
            "floor_milliseconds": round(1e3 * flops / floor.FLOPS_A_SECOND, 1),
        }

    def _training(self) -> dict[str, Any]:
        return {
            "losses": [round(float(loss), 5) for loss in self.run.losses],
            "gradient_norms": [round(float(norm), 5) for norm in self.run.gradient_norms],
            "autocast": self.autocast == {True},
            "padding_free": self.run.padding_free,
        }


def _memory(model: nn.Module) -> dict[str, float]:
    weights = [weight for weight in model.parameters() if weight.is_cuda]
    scales = [w.quant_state.absmax for w in weights if getattr(w, "quant_state", None)]
    sizes = {
        "weights_gib": sum(tensor.nbytes for tensor in weights + scales),
        "peak_gib": timing.with_pools(torch.cuda.max_memory_allocated()),
        "reserved_gib": torch.cuda.max_memory_reserved(),
    }
    return {name: round(size / 2**30, 3) for name, size in sizes.items()}


def _shares(reports: list[normswap.Report]) -> dict[str, Any]:
    """For unpadding and replay, the share of blocks that were taken, and why not the others."""
    figures: dict[str, Any] = {"report": reports[-1].summary, "reasons": []}
    for feature in ("unpad", "replay"):
        if sites := [s for report in reports for s in report.sites if s.computes == feature]:
            last = [site for site in reports[-1].sites if site.computes == feature]
            figures |= {f"{feature}_share": _taken(sites), f"last_{feature}_share": _taken(last)}
            figures["reasons"] += sorted({f"{feature}: {s.reason}" for s in sites if s.reason})
    return figures


def _taken(sites: list[Any]) -> float:
    return round(sum(bool(site.backend and not site.reason) for site in sites) / len(sites), 3)


def _gpu_times(profile: torch.profiler.profile, micro_batches: int) -> dict[str, Any]:
    """Milliseconds a micro-batch."""
    *earlier, _ = profiler.between_marks(profile)
    if not earlier or not earlier[-1]:
        raise RuntimeError("the profiler's trace ends before the last step does")
    kernels, scale = earlier[-1], 1e3 * micro_batches
    matmuls = sum(us for name, us in kernels.items() if FLOOR.search(name))
    others = [(name, us) for name, us in kernels.most_common() if not FLOOR.search(name)]
    return {
        "gpu_milliseconds": round(kernels.total() / scale, 1),
        "matmul_milliseconds": round(matmuls / scale, 1),
        "largest_other_kernels": [[name[:100], round(us / scale, 2)] for name, us in others[:10]],
    }
