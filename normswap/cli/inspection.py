"""`normswap inspect`."""

from __future__ import annotations

import argparse
import dataclasses
import json
import textwrap
from typing import Any

import torch
from torch import nn

from normswap.cli import checklist, checkpointing, dry_run, folders, models, peft
from normswap.cli.errors import UsageError
from normswap.cli.verify import Unchecked
from normswap.patched.options import Options
from normswap.spec import Kernel
from normswap.swap import patching
from normswap.swap.reporting import Entry, report

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclasses.dataclass
class Verification:
    """Rows for `--json`: one for each check that was made, and for each item that had none."""

    verified: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    unchecked: list[dict[str, str]] = dataclasses.field(default_factory=list)


def run(options: argparse.Namespace) -> int:
    if is_job := options.lora or options.checkpointing:
        folders.require_transformers_model(options.model, "examine the blocks of")
    model = _set_up(folders.load_on_meta(options.model, options.trust_remote_code), options)
    patching.apply(model, Options(Kernel.AUTO))
    blocks, note = _examine_blocks(options) if is_job else ([], "")
    found = report(model)
    found.sites.extend(blocks)
    checks = _verify(model) if options.verify else Verification()
    if options.json:
        extra = dataclasses.asdict(checks) if options.verify else {}
        extra |= {"blocks_note": note} if note else {}
        print(json.dumps({"model": options.model, **dataclasses.asdict(found), **extra}, indent=2))
    else:
        paragraph = ["", *textwrap.wrap(note, 100)] if note else []
        print("\n".join([str(found), *paragraph, *_render(checks)]))
    return int(not all(check["passed"] for check in checks.verified))


def _set_up(model: nn.Module, options: argparse.Namespace) -> nn.Module:
    if options.lora:
        model = peft.add_lora(model, in_fp32=True)
    if options.checkpointing:
        checkpointing.turn_on(model)
    return model.train()


def _examine_blocks(options: argparse.Namespace) -> tuple[list[Entry], str]:
    """Their entries, and a note on what those show."""
    try:
        model = models.load_without_weights(options.model, options.trust_remote_code)
        return dry_run.examine(_set_up(model, options)), dry_run.NOTE
    except UsageError as error:
        return [], f"The blocks were not examined for replay and unpadding: {error}"


def _verify(model: nn.Module) -> Verification:
    result = Verification()
    for item in checklist.distinct_items(model):
        subject = {"name": item.name, "computes": item.computes}
        try:
            for label, dtype in _DTYPES.items():
                check = dataclasses.asdict(item.run(dtype))
                result.verified.append({**subject, "dtype": label, **check})
        except Unchecked as reason:
            result.unchecked.append({**subject, "reason": str(reason)})
        except RuntimeError as error:
            raise UsageError(f"cannot verify {item.name}: {error}") from None
    return result


def _render(checks: Verification) -> list[str]:
    lines = []
    if checks.verified:
        place = torch.cuda.get_device_name() if torch.cuda.is_available() else "the interpreter"
        lines += ["", f"Largest errors against float64 on {place}, ours (the original's):"]
    lines += [
        "{verdict:8}  {name}  {computes}  {dtype}  output {output_error:.1e} "
        "({original_output_error:.1e})  gradients {gradient_error:.1e} "
        "({original_gradient_error:.1e})  {reason}".format(
            verdict="ok" if check["passed"] else "FALLBACK" if check["reason"] else "MISMATCH",
            **check,
        ).rstrip()
        for check in checks.verified
    ]
    if checks.unchecked:
        lines += ["", "Not checked, with the first layer of each kind:"]
    return lines + ["{name}  {computes}: {reason}".format(**row) for row in checks.unchecked]
