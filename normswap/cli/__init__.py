"""The `normswap` command."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

import normswap


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0, or 1 if a check of `--verify` failed, or 2 for bad input.

    `run` ends as its program does, by `SystemExit` or another exception if the program raises one.
    With `--strict` it returns 1 if the program succeeded with nothing patched.
    """
    options = _parser().parse_args(argv)
    if options.command == "run":
        from normswap.cli import run

        return run.run(options)

    import torch

    if getattr(options, "verify", False) and not torch.cuda.is_available():
        # Triton reads this when it is imported, which transformers does too.
        os.environ["TRITON_INTERPRET"] = "1"
    from normswap.cli import bench, inspection
    from normswap.cli.errors import UsageError

    try:
        return {"inspect": inspection.run, "bench": bench.run}[options.command](options)
    except UsageError as error:
        print(f"normswap: {error}", file=sys.stderr)
        return 2


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def _probability(text: str) -> float:
    try:
        if 0 <= float(text) < 1:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be at least 0 and below 1, got {text!r}")


def _parser() -> argparse.ArgumentParser:
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument(
        "model", help="a Hugging Face hub name or a folder; only its config is read"
    )
    common.add_argument("--json", action="store_true", help="print JSON for scripts")
    common.add_argument("--trust-remote-code", action="store_true", help="run the model's own code")
    common.add_argument("--lora", action="store_true", help="train adapters on all linear layers")
    common.add_argument("--checkpointing", action="store_true", help="checkpoint each block")

    parser = argparse.ArgumentParser(prog="normswap", description="Fused norms for any model.")
    parser.add_argument("--version", action="version", version=f"normswap {normswap.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    inspect = commands.add_parser("inspect", parents=[common], help="show what would be swapped")
    inspect.add_argument(
        "--verify", action="store_true", help="run each distinct norm and site against its original"
    )
    bench = commands.add_parser("bench", parents=[common], help="time a step, stock and patched")
    bench.add_argument("--batch-size", type=_positive, default=4)
    bench.add_argument("--length", type=_positive, default=512, help="tokens per sequence")
    bench.add_argument(
        "--min-length", type=_positive, help="vary the sequences from this length up to --length"
    )
    bench.add_argument(
        "--precision",
        choices=["bf16-mixed", "16-mixed", "bf16-true", "32-true"],
        default="bf16-mixed",
    )
    bench.add_argument("--rounds", type=_positive, default=10)
    bench.add_argument("--compile", action="store_true", help="also with each block compiled")
    bench.add_argument(
        "--4bit", dest="four_bit", action="store_true", help="QLoRA: --lora on 4-bit weights"
    )
    bench.add_argument(
        "--lora-dropout", type=_probability, default=0.0, metavar="P", help="the adapters' dropout"
    )
    bench.add_argument("--recompute", action="store_true", help="as in normswap.patch")
    bench.add_argument(
        "--replay",
        action=argparse.BooleanOptionalAction,
        help="time replay on and off; or only off",
    )
    bench.add_argument("--unpad", action=argparse.BooleanOptionalAction, help="needs --min-length")
    bench.add_argument("--liger", action="store_true", help="also time all of Liger-Kernel")

    run = commands.add_parser(
        "run",
        help="run a program with normswap on in each trainer or accelerator that it creates",
        usage="normswap run [options] (SCRIPT | -m MODULE) [ARGS ...]",
        # A program's own `--r 16` would be ambiguous.
        allow_abbrev=False,
    )
    run.add_argument("--kernel", choices=["auto", "triton", "pytorch"], default="auto")
    run.add_argument("--no-fuse", dest="fuse", action="store_false", help="swap the norms alone")
    run.add_argument(
        "--exclude", action="append", default=[], metavar="GLOB", help="modules to leave alone"
    )
    run.add_argument(
        "--strict", action="store_true", help="fail if a norm is skipped or nothing is patched"
    )
    run.add_argument("--recompute", action="store_true", help="as in normswap.patch")
    run.add_argument("--replay", action=argparse.BooleanOptionalAction, help="as in normswap.patch")
    run.add_argument("--unpad", action=argparse.BooleanOptionalAction, help="as in normswap.patch")
    run.add_argument("--report", action="store_true", help="print the report's table at the end")
    run.add_argument("-m", dest="is_module", action="store_true", help="the program is a module")
    run.add_argument(
        "program", nargs=argparse.REMAINDER, help="a script or a module, and its arguments"
    )
    return parser
