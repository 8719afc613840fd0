"""transformers' norm classes, built from their signatures and checked against their originals."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from benchmarks.census import sources
from benchmarks.store import save
from normswap.cli.verify import verify_norm
from normswap.recognize.modules import is_leaf_like
from normswap.recognize.probe import recognize
from normswap.swap.survey import survey

WIDTH = 32


def count(only: Sequence[str], workers: int) -> dict[str, Any]:
    return _judge_all(_norm_classes(only))


def count_group_norms(only: Sequence[str], workers: int) -> dict[str, Any]:
    named = [source.cls for source in sources.classes(only, "GroupNorm(?!Conv)")]
    return _judge_all([nn.GroupNorm, *named])


def _norm_classes(only: Sequence[str]) -> list[type[nn.Module]]:
    named = [source.cls for source in sources.classes(only, sources.NORM_NAME)]
    return list(filter(sources.is_named_like_a_norm, named))


def _judge_all(classes: list[type[nn.Module]]) -> dict[str, Any]:
    verdicts = {cls.__name__: judge_class(cls, list(instances(cls))) for cls in classes}
    return {name: verdict for name, verdict in verdicts.items() if verdict}


def instances(cls: type[nn.Module]) -> Iterator[nn.Module]:
    """The class built from guessed arguments, also with each of its switches flipped."""
    parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]
    sizes = (
        "hidden_size",
        "d_model",
        "head_dim",
        "input_size",
        "num_experts",
        "num_key_value_heads",
    )
    config = SimpleNamespace(**dict.fromkeys(sizes, WIDTH), eps=1e-6, rms_norm_eps=1e-6)
    guesses = {"config": config, "eps": 1e-6, "group_size": 8, "n_groups": 4}
    if "GroupNorm" in cls.__name__:
        config.num_groups, config.hidden_act = 4, "relu"
        guesses["num_groups"] = 4
    if cls.__name__ == "ChameleonLayerNorm":
        guesses["hidden_size"] = (4, WIDTH)
    required = {
        p.name: guesses.get(p.name, 1e-6 if "eps" in p.name else WIDTH)
        for p in parameters
        if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD
    }
    variants: list[dict[str, Any]] = [{}]
    for p in parameters:
        if isinstance(p.default, bool) and p.name not in ("bias", "elementwise_affine"):
            variants.append({p.name: not p.default})
        elif p.name == "data_format":
            variants.append({p.name: "channels_first"})
        elif p.default is None and p.name in ("hidden_size", "dim", "group_size", "n_groups"):
            variants.append({p.name: guesses.get(p.name, WIDTH)})
    if issubclass(cls, nn.LayerNorm) and not required:
        required = {"normalized_shape": WIDTH}
    if issubclass(cls, nn.GroupNorm) and not required:
        required = {"num_groups": 4, "num_channels": WIDTH}
    for variant in variants:
        try:
            module = cls(**{**required, **variant})
        except Exception:
            continue
        yield module


def judge_class(cls: type[nn.Module], modules: list[nn.Module]) -> dict[str, str] | None:
    """`None` for a class that only wraps a norm, or has "Norm" in a longer name."""
    if not modules:
        source = inspect.getsource(cls)
        if re.search(r"self\.\w+ = [\w.]*(Norm|Linear|Conv|Layer|Model|Embed)\w*\(", source):
            return None
        return {"status": "not built", "reason": "its arguments could not be guessed"}
    findings = survey(modules[0])
    if not is_leaf_like(modules[0]) or any(m is not modules[0] for m in findings):
        finding = findings.get(modules[0])
        return finding and {"status": "skipped", "reason": str(finding.reason or "")}
    formulas = [recognize(module) for module in modules]
    if refusals := [formula.reason for formula in formulas if formula.reason]:
        return {"status": "skipped" if formulas[0].is_norm else "no norm", "reason": refusals[0]}
    checks = [verify_norm(module, torch.bfloat16) for module in modules]
    if fallbacks := [check.reason for check in checks if check.reason]:
        return {"status": "skipped", "reason": fallbacks[0]}
    return {"status": "swapped" if all(check.passed for check in checks) else "MISMATCH"}


def check_specs() -> bool:
    """Holds one module of each distinct spec to the accuracy rule."""
    seen: dict[Any, bool] = {}
    for cls in _norm_classes(()):
        for module in filter(is_leaf_like, instances(cls)):
            formula = recognize(module)
            if formula.solution is None:
                continue
            # The source tells apart roundings, which an fp32 probe does not show.
            key = (formula.spec, formula.fetch, cls.forward.__code__.co_code)
            if key not in seen:
                check = verify_norm(module, torch.bfloat16)
                seen[key] = check.passed
                if not check.passed:
                    print(cls.__name__, check)
    summary = {"specs": len(seen), "passed": sum(seen.values())}
    print(summary)
    save("census_specs", [summary])
    return all(seen.values())
