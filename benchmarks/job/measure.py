"""One peer's figures for one job.

A single `train` warms up, runs the timed steps, and runs their lengths again under the profiler.
A second `train` on the same model can lose autocast, because accelerate takes it for prepared.
"""

from __future__ import annotations

import gc
import time
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
import transformers
from torch._dynamo.utils import counters

import normswap
from benchmarks import profiler
from benchmarks.job import trainers
from benchmarks.job.jobs import ACCUMULATION, Job
from benchmarks.job.stages import Link, Stage
from benchmarks.job.trainers import DEVICE
from benchmarks.step import FLOOR
from normswap.replay.reasons import ReplayReason

_LIBRARIES = ("transformers", "trl", "peft", "accelerate")


def measure(job: Job, peer: str, link: Link, folder: Path) -> None:
    """Tells `link` of each stage, and of the figures that it brought."""
    torch._dynamo.config.recompile_limit = 256
    # cuDNN's attention plans anew for each length.
    if not job.padded:
        torch.backends.cuda.enable_cudnn_sdp(False)
    warm_up, timed = job.lengths()
    _rehearse(trainers.build(job.shallow(), peer, warm_up, folder / "shallow"))
    link.tell(Stage.REHEARSED, versions=_versions(peer))
    link.wait()

    trainer = trainers.build(job, peer, warm_up + timed + timed, folder / "whole")
    meter = _Meter(job, peer, trainer, link)
    trainer.add_callback(meter)
    trainer.train()
    link.tell(Stage.DONE, **meter.gpu_times())


def _rehearse(trainer: Any) -> None:
    trainer.train()
    # Libraries keep references to the model, whose memory would count towards the job's peak.
    trainer.optimizer.state.clear()
    for parameter in trainer.model.parameters():
        parameter.grad, parameter.data = None, parameter.data.new_empty(0)
    gc.collect()
    torch.cuda.empty_cache()


def _versions(peer: str) -> dict[str, str]:
    own = {"Liger": ("liger-kernel",), "Unsloth": ("unsloth", "unsloth_zoo")}.get(peer, ())
    return {name: metadata.version(name) for name in (*_LIBRARIES, *own)}


def _graphs() -> int:
    return counters["stats"]["unique_graphs"]


def _now() -> float:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


class _Meter(transformers.TrainerCallback):
    def __init__(self, job: Job, peer: str, trainer: Any, link: Link) -> None:
        self.job, self.peer, self.trainer, self.link = job, peer, trainer, link
        self.micro_batches = job.steps * ACCUMULATION
        self.profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        self.start, self.graphs_at_start = 0.0, 0
        self.autocast: set[bool] = set()
        # The embedding is inside the model, and outside all that a peer fuses or compiles.
        trainer.model.get_input_embeddings().register_forward_pre_hook(self._note_autocast)
        self.ran_eagerly = False
        if peer == "compiled":
            trainer.model.get_decoder().layers[-1].mlp.register_forward_pre_hook(self._note_eager)

    def _note_eager(self, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self.ran_eagerly = True

    def _note_autocast(self, *_: Any) -> None:
        self.autocast.add(torch.is_autocast_enabled(DEVICE))

    def on_log(self, args: Any, state: Any, control: Any, logs: Any, **kwargs: Any) -> None:
        """Logging is the last thing in a step. The summary of the whole run has no "loss"."""
        if "loss" not in logs:
            return
        if state.global_step == self.job.steps:
            self._start_timing()
        elif state.global_step == 2 * self.job.steps:
            self._stop_timing()
            if DEVICE == "cuda":
                self.profile.start()
                profiler.mark()
        elif state.global_step == 3 * self.job.steps:
            if DEVICE == "cuda":
                profiler.mark()
                torch.cuda.synchronize()
            self.link.tell(Stage.PROFILED)
            if DEVICE == "cuda":
                self.profile.stop()

    def _check_setup(self) -> None:
        # Unsloth decides on autocast itself. Its row says what it chose.
        if self.autocast != {True} and self.peer != "Unsloth":
            raise RuntimeError("the model ran without autocast")
        if self.ran_eagerly:
            raise RuntimeError("a block that should be compiled ran eagerly")

    def _start_timing(self) -> None:
        self._check_setup()
        # A full collection takes as long as a step, and would hit one peer and not another.
        gc.collect()
        _now()
        self.link.tell(Stage.WARM)
        self.link.wait()
        if DEVICE == "cuda":
            torch.cuda.reset_peak_memory_stats()
        self.graphs_at_start, self.start = _graphs(), _now()

    def _stop_timing(self) -> None:
        seconds = _now() - self.start
        self._check_setup()
        model = self.trainer.model
        logs = [log for log in self.trainer.state.log_history if "loss" in log]
        figures = {
            "milliseconds": round(1e3 * seconds / self.micro_batches, 1),
            "losses": [round(float(log["loss"]), 5) for log in logs],
            "gradient_norms": [round(float(log["grad_norm"]), 5) for log in logs],
            "graphs_compiled_while_timed": _graphs() - self.graphs_at_start,
            "autocast": self.autocast == {True},
            "padding_free": bool(self.trainer.args.padding_free),
        }
        if DEVICE == "cuda":
            sizes = {
                "weights_gib": sum(p.nbytes for p in model.parameters() if p.is_cuda),
                "peak_gib": torch.cuda.max_memory_allocated(),
                "reserved_gib": torch.cuda.max_memory_reserved(),
            }
            figures |= {name: round(size / 2**30, 3) for name, size in sizes.items()}
        if self.peer in trainers.PATCHES:
            report = normswap.report(model)
            figures["report"] = report.summary
            figures["norms_on_triton"] = sum(norm.backend == "triton" for norm in report.swapped)
            reasons = [site.reason for site in report.sites if site.computes == "replay"]
            left = [reason for reason in reasons if reason not in ("", str(ReplayReason.NO_GAIN))]
            if left and DEVICE == "cuda":
                raise RuntimeError(f"a block was not replayed: {left[0]}")
        self.link.tell(Stage.TIMED, **figures)

    def gpu_times(self) -> dict[str, Any]:
        """Milliseconds a micro-batch. Reading the trace needs no GPU."""
        if DEVICE != "cuda":
            return {}
        *earlier, _ = profiler.between_marks(self.profile)
        if not earlier or not earlier[-1]:
            raise RuntimeError("the profiler's trace ends before the last step does")
        kernels, scale = earlier[-1], 1e3 * self.micro_batches
        floor = sum(us for name, us in kernels.items() if FLOOR.search(name))
        others = [(name, us) for name, us in kernels.most_common() if not FLOOR.search(name)]
        return {
            "gpu_milliseconds": round(kernels.total() / scale, 1),
            "floor_milliseconds": round(floor / scale, 1),
            "largest_other_kernels": [
                [name[:160], round(us / scale, 2)] for name, us in others[:8]
            ],
        }
