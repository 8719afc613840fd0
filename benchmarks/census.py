"""Which of the installed transformers' norms are swapped, and why the others are not.

Every model type is built from its default config on the meta device, in worker processes with a
memory cap. Norm classes that no default config uses are built from their signatures. Names pick
the classes to count here; the product itself never looks at them.

    python -m benchmarks.census            # writes results/census.json and docs/models.md
    python -m benchmarks.census --specs    # only checks each distinct spec, in bf16
"""

from __future__ import annotations

import argparse
import ast
import importlib
import inspect
import json
import multiprocessing
import os
import re
import resource
import signal
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"

import transformers
from transformers.models.auto import configuration_auto

import normswap
from benchmarks.store import RESULTS, save
from normswap.cli.models import build_on_meta
from normswap.cli.verify import verify_norm
from normswap.recognize.probe import is_leaf_like, recognize
from normswap.swap import residual
from normswap.swap.survey import survey

MEMORY_CAP = 8 * 2**30
SECONDS_PER_MODEL = 60
NORM_NAME = re.compile(r"Norm(?!al|ed)")
OTHER_FAMILY = re.compile(r"BatchNorm|GroupNorm|InstanceNorm|WeightNorm")
WIDTH = 32


def is_named_like_a_norm(cls: type) -> bool:
    name = cls.__name__.replace("PreLayerNorm", "")
    return bool(NORM_NAME.search(name) and not OTHER_FAMILY.search(name))


def modeling_files() -> Iterator[tuple[str, ast.Module]]:
    root = Path(transformers.__file__).parent
    for path in sorted(root.glob("models/*/modeling_*.py")):
        yield f"transformers.models.{path.parent.name}.{path.stem}", ast.parse(path.read_text())


def classes_of(entry: tuple[str, ast.Module]) -> Iterator[tuple[type[nn.Module], ast.ClassDef]]:
    name, tree = entry
    try:
        module = importlib.import_module(name)
    except Exception:
        return
    for node in tree.body:
        cls = getattr(module, node.name, None) if isinstance(node, ast.ClassDef) else None
        if isinstance(node, ast.ClassDef) and isinstance(cls, type) and issubclass(cls, nn.Module):
            yield cls, node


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
    for variant in variants:
        try:
            module = cls(**{**required, **variant})
        except Exception:
            continue
        yield module


def norm_classes() -> Iterator[tuple[type[nn.Module], list[nn.Module]]]:
    for entry in modeling_files():
        if any(NORM_NAME.search(getattr(node, "name", "")) for node in entry[1].body):
            for cls, _ in classes_of(entry):
                if is_named_like_a_norm(cls):
                    yield cls, list(instances(cls))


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
        return finding and {"status": "skipped", "reason": finding.reason}
    forms = [recognize(module) for module in modules]
    if refusals := [form.reason for form in forms if form.reason]:
        return {"status": "skipped" if forms[0].is_norm else "no norm", "reason": refusals[0]}
    checks = [verify_norm(module, torch.bfloat16) for module in modules]
    return {"status": "swapped" if all(check.passed for check in checks) else "MISMATCH"}


def judge_model(model_type: str) -> tuple[str, dict[str, Any]]:
    signal.alarm(SECONDS_PER_MODEL)
    try:
        model = build_on_meta(configuration_auto.CONFIG_MAPPING[model_type]())
    except Exception as error:
        return model_type, {"error": type(error).__name__}
    finally:
        signal.alarm(0)
    report = normswap.report(normswap.patch(model))
    swapped = {entry.name for entry in report.swapped}
    # A module named like a norm that the report does not mention counts against us too.
    silent = {
        type(module).__name__: recognize(module).reason
        for name, module in model.named_modules()
        if is_named_like_a_norm(type(module))
        and name not in swapped
        and is_leaf_like(module)
        and not survey(module)
    }
    return model_type, {
        "swapped": len(report.swapped),
        "fused": len(report.fused),
        "skipped": {**silent, **{entry.type: entry.reason for entry in report.skipped}},
    }


def limit_worker() -> None:
    def time_out(*_: object) -> None:
        raise TimeoutError

    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    signal.signal(signal.SIGALRM, time_out)


def judge_blocks() -> dict[str, str]:
    """Each class that adds and then normalises: "" if an add is fused, else why not."""
    outcomes = {}
    for entry in modeling_files():
        for cls, node in classes_of(entry):
            norms = tuple(
                target.attr
                for assign in ast.walk(node)
                if isinstance(assign, ast.Assign)
                and isinstance(target := assign.targets[0], ast.Attribute)
                and NORM_NAME.search(text := ast.unparse(assign.value))
                and not OTHER_FAMILY.search(text)
            )
            forward = [f for f in node.body if getattr(f, "name", "") == "forward"]
            if norms and forward and adds_then_normalises(forward[0], norms):
                outcome = residual.analyze(cls, norms).outcome
                reasons = [*outcome.refused.values(), "something else runs between add and norm"]
                outcomes[cls.__name__] = "" if outcome.fused else reasons[0]
    return outcomes


def adds_then_normalises(forward: ast.AST, norms: tuple[str, ...]) -> bool:
    """Whether a norm's argument is a sum, or was last assigned one. Independent of the rewriter."""
    nodes = [node for node in ast.walk(forward) if isinstance(node, (ast.stmt, ast.Call))]
    sums: set[str] = set()

    def is_sum(value: ast.AST) -> bool:
        return isinstance(getattr(value, "op", None), ast.Add) or getattr(value, "id", "") in sums

    for node in sorted(
        nodes, key=lambda n: (n.end_lineno, n.end_col_offset, not hasattr(n, "func"))
    ):
        if isinstance(node, ast.Call):
            if getattr(node.func, "attr", "") in norms and node.args and is_sum(node.args[0]):
                return True
        elif isinstance(node, (ast.Assign, ast.AugAssign)):
            plain = isinstance(node, ast.Assign)
            target, value = (node.targets[0], node.value) if plain else (node.target, node)
            names = {name.id for name in ast.walk(target) if isinstance(name, ast.Name)}
            sums = sums | names if is_sum(value) else sums - names
    return False


def check_specs() -> bool:
    """Holds one module of each distinct spec to the accuracy rule."""
    seen: dict[Any, bool] = {}
    for cls, modules in norm_classes():
        for module in filter(is_leaf_like, modules):
            form = recognize(module)
            if form.solution is None:
                continue
            # The source tells apart roundings, which an fp32 probe does not show.
            key = (form.solution.spec, form.weight, form.bias, cls.forward.__code__.co_code)
            if key not in seen:
                check = verify_norm(module, torch.bfloat16)
                seen[key] = check.passed
                if not check.passed:
                    print(cls.__name__, check)
    summary = {"specs": len(seen), "passed": sum(seen.values())}
    print(summary)
    save("census_specs", [summary])
    return all(seen.values())


def write_page(census: dict[str, Any]) -> None:
    classes, models, blocks = census["classes"], census["models"], census["blocks"]
    status = Counter(entry["status"] for entry in classes.values())
    norm_like = len(classes) - status["no norm"]
    built = {name: entry for name, entry in models.items() if "error" not in entry}
    with_norms = {name: e for name, e in built.items() if e["swapped"] or e["skipped"]}
    complete = [name for name, entry in with_norms.items() if not entry["skipped"]]
    fused = sum(not reason for reason in blocks.values())

    def share(part: int, whole: int) -> str:
        return f"{part} of {whole} ({part / whole:.1%})"

    sections = [
        "# Supported models",
        "normswap recognises what a module computes, so it has no list of models. This page is "
        f"what `python -m benchmarks.census` finds in transformers {census['transformers']}. For "
        "any other model, run `normswap inspect MODEL`.",
        "| what | count |\n|---|---|\n"
        "| LayerNorm- and RMSNorm-like classes swapped, each checked against its original in "
        f"bf16 | {share(status['swapped'], norm_like)} |\n"
        "| model types with such norms that have none skipped | "
        f"{share(len(complete), len(with_norms))} |\n"
        f"| model types without such norms | {len(built) - len(with_norms)} |\n"
        f"| model types that do not build from a default config | {len(models) - len(built)} |\n"
        "| block classes that add and then normalise, with an add fused | "
        f"{share(fused, len(blocks))} |",
        "## Classes that are not swapped",
        "| class | status | why |\n|---|---|---|\n"
        + "\n".join(
            f"| `{name}` | {entry['status']} | {entry.get('reason', '')} |"
            for name, entry in classes.items()
            if entry["status"] != "swapped"
        ),
        "## Model types with a skipped norm",
        "Their other norms are swapped.",
        "| model type | swapped | skipped class | why |\n|---|---|---|---|\n"
        + "\n".join(
            f"| {name} | {entry['swapped']} | `{cls}` | {reason} |"
            for name, entry in with_norms.items()
            for cls, reason in entry["skipped"].items()
        ),
        "## Blocks whose add is not fused",
        "| why | classes |\n|---|---|\n"
        + "\n".join(f"| {why} | {n} |" for why, n in Counter(blocks.values()).most_common() if why),
        "## Model types with every norm swapped",
        ", ".join(complete),
        "## Model types that did not build",
        "Their default config is incomplete, or they need a download or another package.",
        ", ".join(name for name in models if name not in built),
    ]
    (RESULTS.parent.parent / "docs" / "models.md").write_text("\n\n".join(sections) + "\n")
    print(sections[2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--specs", action="store_true", help="only check each distinct spec")
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    if options.specs:
        sys.exit(not check_specs())

    census: dict[str, Any] = {"transformers": transformers.__version__, "blocks": judge_blocks()}
    with multiprocessing.get_context("fork").Pool(options.workers, limit_worker, (), 4) as pool:
        pending = pool.map_async(judge_model, sorted(configuration_auto.CONFIG_MAPPING_NAMES), 16)
        verdicts = {cls.__name__: judge_class(cls, modules) for cls, modules in norm_classes()}
        census["classes"] = {name: verdict for name, verdict in verdicts.items() if verdict}
        census["models"] = dict(pending.get())
    (RESULTS / "census.json").write_text(json.dumps(census, indent=0) + "\n")
    write_page(census)


if __name__ == "__main__":
    main()
