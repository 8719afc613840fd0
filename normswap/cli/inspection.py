"""`normswap inspect`."""

from __future__ import annotations

import argparse
import dataclasses
import json
from typing import Any

import torch
from torch import nn

from normswap.cli import models
from normswap.cli.verify import verify_norm
from normswap.swap import patching
from normswap.swap.reporting import report
from normswap.swap.survey import survey


def run(options: argparse.Namespace) -> int:
    model = models.load(options.model, options.trust_remote_code, "meta")
    patching.apply(model, "auto", fuse=True, exclude=(), strict=False)
    found = report(model)
    checks = _verify(model) if options.verify else []
    if options.json:
        extra = {"verified": checks} if options.verify else {}
        print(json.dumps({"model": options.model, **dataclasses.asdict(found), **extra}, indent=2))
    else:
        print(found)
        if checks:
            place = torch.cuda.get_device_name() if torch.cuda.is_available() else "the interpreter"
            print(f"\nLargest errors against float64 on {place}, ours (the original's):")
        for check in checks:
            print(
                "{verdict:8}  {name}  {dtype}  output {output_error:.1e} "
                "({original_output_error:.1e})  gradients {gradient_error:.1e} "
                "({original_gradient_error:.1e})  {reason}".format(
                    verdict="ok" if check["passed"] else "MISMATCH", **check
                ).rstrip()
            )
    return int(not all(check["passed"] for check in checks))


def _verify(model: nn.Module) -> list[dict[str, Any]]:
    distinct = {f.form: (f.name, norm) for norm, f in reversed(survey(model).items()) if f.form}
    try:
        return [
            {"name": name, "dtype": label, **dataclasses.asdict(verify_norm(norm, dtype))}
            for name, norm in reversed(distinct.values())
            for label, dtype in (("bfloat16", torch.bfloat16), ("float16", torch.float16))
        ]
    except RuntimeError as error:
        raise models.UsageError(f"cannot verify: {error}") from None
