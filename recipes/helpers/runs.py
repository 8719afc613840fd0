"""A run's device, its output folder and its peak memory."""

from __future__ import annotations

import argparse
import json
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from normswap.machine import why_gpu_is_unusable


def has_gpu() -> bool:
    """Says so if there is a GPU that torch cannot use."""
    if problem := why_gpu_is_unusable():
        print(f"warning: running on the CPU, because {problem}", file=sys.stderr)
    return torch.cuda.is_available()


def peak_gib() -> float:
    """Allocated on the GPU, or else resident in the process."""
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 2**30
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset / 2**30
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**30


def prepare_output(
    options: argparse.Namespace,
    checkpoints: Mapping[Path, int | None],
    same_on_resume: Sequence[str] = (),
    is_main: bool = True,
) -> Path | None:
    """Checks that the run can write its folder and spoils no other; returns what to resume from.

    `checkpoints` are those in the folder, each with its step, or `None` if a kill cut it short.
    """
    folder, resume = options.output, getattr(options, "resume", False)
    record, metrics = folder / "options.json", folder / "metrics.json"
    ours = json.loads(json.dumps(vars(options), default=str))
    whole = {step: path for path, step in checkpoints.items() if step}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        earlier = json.loads(record.read_text()) if record.exists() else ours
        if earlier.get("stock") != options.stock:
            kind = "patched" if options.stock else "--stock"
            sys.exit(f"error: {folder} holds a {kind} run; choose another --output")
        if resume:
            if not whole:
                sys.exit(f"error: {folder} has no checkpoint to resume from")
            for name in ("model", "data", "subset", "split", *same_on_resume):
                # A flag that is off equals one that the record lacks.
                if (earlier.get(name) or None) != (ours[name] or None):
                    sys.exit(f"error: the run in {folder} has {name}={earlier.get(name)}")
        elif whole and not metrics.exists():
            sys.exit(f"error: {folder} holds an unfinished run; pass --resume, or delete it")
        if is_main:
            for path, step in checkpoints.items():
                if not (resume and step):
                    shutil.rmtree(path) if path.is_dir() else path.unlink()
            metrics.unlink(missing_ok=True)
            (draft := folder / "options.tmp").write_text(json.dumps(ours))
            draft.replace(record)
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot write to the folder {folder}: {error}")
    return whole[max(whole)] if resume else None
