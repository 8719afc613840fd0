"""Unpadding in each language model of transformers, made small: against the padded model.

python -m benchmarks.census.unpadding               # writes results/unpadding.json
python -m benchmarks.census.unpadding llama bert    # prints, and writes nothing
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import re
import sys
import warnings
from collections import Counter
from importlib import metadata
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto import configuration_auto, modeling_auto

import normswap
from benchmarks.census.__main__ import as_json
from benchmarks.census.shrink import small_configs
from benchmarks.census.steps import MOST_PARAMETERS, difference
from benchmarks.census.workers import judge_all, time_limit
from benchmarks.store import RESULTS

HEADS = {
    **dict.fromkeys(modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, "ImageTextToText"),
    **dict.fromkeys(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, "CausalLM"),
    **dict.fromkeys(modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, "MaskedLM"),
}
LENGTHS = (29, 7, 18, 12)
SECONDS = 20


def padded_batch(side: str) -> dict[str, Tensor]:
    """No label reads padding: each sequence's first token has none."""
    generator = torch.Generator().manual_seed(len(side))
    ids = torch.randint(3, 100, (len(LENGTHS), max(LENGTHS)), generator=generator)
    mask = torch.arange(max(LENGTHS)) < torch.tensor(LENGTHS)[:, None]
    mask = mask.flip(1) if side == "left" else mask
    labels = ids.where(mask & (mask.cumsum(1) > 1), -100)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


def step(model: nn.Module, side: str) -> dict[str, Tensor]:
    model.zero_grad()
    transformers.set_seed(0)
    loss = model(**padded_batch(side)).loss
    loss.backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"loss": loss.detach(), **gradients}


def _without_dropout(config: Any) -> Any:
    """An unpadded block draws other masks."""
    for name, value in vars(config).items():
        if isinstance(value, transformers.PretrainedConfig):
            _without_dropout(value)
        elif re.search("drop", name) and type(value) is float:
            setattr(config, name, 0.0)
    return config


def _build(model_type: str, config: Any) -> nn.Module:
    head = getattr(transformers, f"AutoModelFor{HEADS[model_type]}")
    with torch.device("meta"):
        if sum(p.numel() for p in head.from_config(config).parameters()) > MOST_PARAMETERS:
            raise MemoryError
    torch.manual_seed(0)
    model = head.from_config(config).float().train()
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    return model


def judge(model_type: str) -> dict[str, Any]:
    for config in small_configs(configuration_auto.CONFIG_MAPPING[model_type]):
        try:
            with time_limit(SECONDS):
                stock = _build(model_type, _without_dropout(config))
                if all(step(copy.deepcopy(stock), s)["loss"].isfinite() for s in ("right", "left")):
                    break
        except Exception:
            continue
    else:
        return {"error": "no small stock model takes a step"}
    try:
        with time_limit():
            return compare(stock)
    except Exception as error:
        return {"mismatch": f"it raises {error!r}"}


def compare(stock: nn.Module) -> dict[str, Any]:
    """Each side of padding is a job of its own, whose second step is compared.

    The first fills a cache, as a plain loop does. The second is checkpointed, as in TRL.
    """
    verdict: dict[str, Any] = {"head": type(stock).__name__, "mismatch": ""}
    for side in ("right", "left"):
        if side == "left":
            with contextlib.suppress(ValueError):
                stock.gradient_checkpointing_enable()
        ours, padded = normswap.patch(copy.deepcopy(stock), unpad=True), copy.deepcopy(stock)
        for model in (ours, padded):
            step(model, side)
            torch.manual_seed(0)
            with torch.no_grad():
                # Fresh norms and gates are ones and zeros, which would hide mistakes.
                for parameter in model.parameters():
                    parameter.add_(torch.randn_like(parameter), alpha=0.02)
        expected = step(padded, side)
        if found := difference(step(ours, side), expected, expected):
            verdict["mismatch"] = f"with {side} padding, {found}"
        rows = [e for e in normswap.report(ours).sites if e.computes == "unpad" and e.backend]
        verdict[side] = dict(Counter(row.reason or "unpadded" for row in rows))
    return verdict


def kind_of(verdict: dict[str, Any]) -> str:
    if "error" in verdict:
        return "no small model"
    if verdict["mismatch"]:
        return "mismatch"
    outcomes = {*verdict["right"], *verdict["left"]}
    if "unpadded" not in outcomes:
        return "no block"
    return "every block" if len(outcomes) == 1 else "some blocks"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("only", nargs="*", metavar="TYPE")
    parser.add_argument("--workers", type=int, default=1)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    types = judge_all(judge, options.only or sorted(HEADS), options.workers)
    counts = Counter(map(kind_of, types.values()))
    versions = {name: metadata.version(name) for name in ("torch", "transformers")}
    text = as_json({**versions, "counts": dict(counts.most_common()), "types": types})
    if options.only:
        print(text, end="")
    else:
        (RESULTS / "unpadding.json").write_text(text)
        print(dict(counts))
    sys.exit(bool(counts["mismatch"]))


if __name__ == "__main__":
    main()
