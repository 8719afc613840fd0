"""A training step of every model type of transformers, made small: patched against stock."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.utils import _pytree
from transformers.models.auto import configuration_auto

import normswap
from benchmarks.census.batches import guess_batches
from benchmarks.census.models import model_types
from benchmarks.census.shrink import small_configs
from benchmarks.census.workers import judge_all, time_limit
from normswap.cli import models

MOST_PARAMETERS = 60_000_000
SECONDS = 25
TOLERANCE = 1e-3
"""In fp32, of each tensor's norm."""
NUDGE = 1e-7
"""About one rounding in fp32."""


class Use(NamedTuple):
    dtype: torch.dtype = torch.float32
    autocast: bool = False
    checkpointing: bool = False
    recompute: bool = False


USES = {
    "fp32": Use(),
    "bf16": Use(torch.bfloat16, recompute=True),
    "bf16-mixed, checkpointed": Use(autocast=True, checkpointing=True),
}


def count(only: Sequence[str], workers: int) -> dict[str, Any]:
    return judge_all(judge, model_types(only), workers)


def judge(model_type: str) -> dict[str, Any]:
    for config in small_configs(configuration_auto.CONFIG_MAPPING[model_type]):
        try:
            with time_limit(SECONDS):
                stock = _build(config)
                batches = list(guess_batches(stock))
        except Exception:
            continue
        for inputs in batches:
            try:
                with time_limit(SECONDS):
                    exact = step(copy.deepcopy(stock), inputs, USES["fp32"])
            except Exception:
                continue
            return compare(stock, inputs, exact)
    return {"error": "no small stock model takes a step"}


def _build(config: Any) -> nn.Module:
    if sum(p.numel() for p in models.build_on_meta(config).parameters()) > MOST_PARAMETERS:
        raise MemoryError
    torch.manual_seed(0)
    model = models.build(config).float()
    with torch.no_grad():
        # Fresh norms have weights of one and biases of zero, which would hide mistakes.
        for parameter in model.parameters():
            if parameter.ndim == 1 and parameter.is_floating_point():
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def compare(stock: nn.Module, inputs: dict[str, Any], exact: dict[str, Tensor]) -> dict[str, Any]:
    """For each use that the stock model can run, how the patched one differs from it, or ""."""
    verdict: dict[str, Any] = {"uses": {}}
    for name, use in USES.items():
        try:
            with time_limit(SECONDS):
                expected = exact if name == "fp32" else step(copy.deepcopy(stock), inputs, use)
        except Exception:
            continue
        model = normswap.patch(copy.deepcopy(stock), kernel="triton", recompute=use.recompute)
        try:
            with time_limit(SECONDS):
                verdict["uses"][name] = difference(step(model, inputs, use), expected, exact)
        except TimeoutError:
            break
        except Exception as error:
            verdict["uses"][name] = f"it raises {error!r}"
        if name == "fp32":
            report = normswap.report(model)
            ran = [entry.backend for entry in (*report.swapped, *report.sites)]
            verdict |= {backend: ran.count(backend) for backend in ("triton", "pytorch")}
            if verdict["uses"][name]:
                verdict["nudged"] = difference(step(_nudged(stock), inputs, use), exact, exact)
    return verdict


def _nudged(stock: nn.Module) -> nn.Module:
    """Shows how far rounding alone moves this model."""
    model = copy.deepcopy(stock)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.mul_(1 + NUDGE * torch.randn_like(parameter))
    return model


def step(model: Any, inputs: dict[str, Any], use: Use) -> dict[str, Tensor]:
    """The outputs, and the parameters' gradients."""
    model.to(use.dtype).train()
    if use.checkpointing:
        with contextlib.suppress(ValueError):
            model.gradient_checkpointing_enable()
    inputs = _pytree.tree_map_only(
        Tensor, lambda t: t.to(use.dtype) if t.is_floating_point() else t, inputs
    )
    transformers.set_seed(0)
    with torch.autocast("cpu", torch.bfloat16, enabled=use.autocast):
        leaves = _pytree.tree_leaves(model(**inputs))
    outputs = [t for t in leaves if isinstance(t, Tensor) and t.requires_grad]
    generator = torch.Generator().manual_seed(0)
    sum((t.float() * torch.randn(t.shape, generator=generator)).sum() for t in outputs).backward()
    return {
        **{f"output {i}": t.detach() for i, t in enumerate(outputs)},
        **{name: p.grad for name, p in model.named_parameters() if p.grad is not None},
    }


def difference(ours: dict[str, Tensor], stock: dict[str, Tensor], exact: dict[str, Tensor]) -> str:
    def kinds(tensors: dict[str, Tensor]) -> set[tuple[Any, ...]]:
        return {(name, t.shape, t.dtype) for name, t in tensors.items()}

    if other := kinds(ours) ^ kinds(stock):
        return f"{min(other, key=str)[0]} is missing, or has another shape or dtype"

    def errors(tensors: dict[str, Tensor]) -> Tensor:
        norms = [(tensors[name].float() - exact[name]).nan_to_num().norm() for name in names]
        return torch.stack(norms)

    names = [name for name, t in exact.items() if name in stock and stock[name].shape == t.shape]
    if any(not torch.equal(ours[name].isfinite(), stock[name].isfinite()) for name in names):
        return "other values are finite"
    sizes = torch.stack([exact[name].nan_to_num().norm() for name in names])
    # A gradient that is zero on paper holds only rounding errors.
    sizes = sizes.clamp(min=sizes.median())
    if stock is exact:
        relative = errors(ours) / sizes
        worst = int(relative.argmax())
        error = relative[worst]
        return f"{names[worst]} is off by {error:.1e}" if error > TOLERANCE else ""
    ratio = (errors(ours) / sizes).mean() / (errors(stock) / sizes).mean()
    return f"it is {ratio:.1f} times as far from fp32" if ratio > 2 else ""
