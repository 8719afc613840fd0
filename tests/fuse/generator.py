"""Seeded `forward` methods that mix sites with whatever could disturb them, patched against stock.

    python -m tests.fuse.generator FIRST_SEED COUNT [PROCESSES]

prints each method that differs, and exits with 1 if there is one.
"""

import collections
import contextlib
import copy
import importlib.util
import math
import multiprocessing
import os
import random
import sys
import tempfile
import textwrap
import warnings
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

import normswap
from tests.blocks import RMS, OnePlusRMS, TanhGELU
from tests.support import DEVICE, randomize

SHAPE = (2, 3, 16)
HALF = torch.float16
"""With bf16's three digits, rounding could not be told from a fault."""

HEAD = """\
import torch
import torch.nn.functional as F
from torch import nn

from tests.blocks import halves
from tests.fuse.generator import Parts


def rotate(q, k, cos, sin):
    return halves(q, cos, sin), halves(k, cos, sin)


class Block(Parts):
    def forward(self, a, b):
        c, d, r = a * 0.5, b - a, a - 1
"""

# `{x}`, `{y}` and `{z}` are variables. `~` is a line where anything may stand.
SITES = [
    "{x} = {y} + {z}; ~; {y} = {norm}({x})",
    "{x} = {y} + {linear}({z}); r = {x}; ~; {x} = {norm}({x}); ~; {x} = r + {linear}({x})",
    "{x} = {y} + {z}; ~; {x} = {x} + {linear}({norm}({x}))",
    "{x} = {y} + {z}; ~; {y} = {norm}({x}{cast})",
    "{x} = ({y} + {z}){cast}; {y} = {norm}({x}); ~; {z} = {x} * {y}",
    "{x} = {norm}({y} + {z})",
    "t = {y} + {z}; if self.flag:;     ~;     {x} = {norm}(t); else:;     {x} = t * 0.5",
    "if self.flag:;     t = {y} + {z}; else:;     t = {y}; ~; {x} = {norm}(t)",
    "{x} = {y} + {z} * {y}[:, :1]; ~; {z} = {norm}({x})",
    "t = self.gain * {z}; ~; {x} = {y} + t; {z} = {norm}({x})",
    "{x} = F.layer_norm({y} + {z}, (16,), self.gain)",
    "{x} = F.rms_norm({y}, (16,)); ~; {z} = {x} * (1 + {y})",
    "{x} = {act}({linear}({y})) * {linear}({y})",
    "{x} = {act}({y}) * {other}({y})",
    "{x} = {z} * {act}({y})",
    "{x} += {act}({x}) * {linear}({y})",
    "t = {act}({y}); ~; {x} = t * {z}",
    "t = {linear}({y}); u = {act}(t); ~; {x} = {other}({z}) * u",
    "{x} = {act}({norm}({y}))",
    "t = {norm}({y}{cast}); ~; {x} = {act}(t)",
    "{x} = {act}({norm}({y})) * {z}",
    "{x} = self.long({y})",
    "{x} = {norm}({y}) * (1 + {z}) + {x}",
    "{x} = {z}[:, :1] + ({y}[:, :1] + self.gain) * {norm}({x})",
    "t = {norm}({y}); ~; {x} = (t * (1 + {other}({z})) + {y}).type_as({z})",
    "{x} = {y} + {z}; t = {norm}({x}); ~; {y} = t * (0.5 + {z}) + {y}; {z} = {x} - {y}",
    "{x}, {y} = rotate({y}, {z}, self.cos, self.sin)",
    "t = {norm}({linear}({y})); u = {norm}({z}); ~; {x}, {y} = rotate(t, u, self.cos, self.sin)",
    "t = {norm}({y}).transpose(0, 1); ~; {x} = halves(t, self.cos[:, None], self.sin[:, None]).transpose(0, 1)",
    "{x} = {norm}({y}); ~; {y} = {linear}({x}); ~; {z} = {linear}({x}) + {x}",
]
HARMLESS = [
    "{x} = {y}",
    "{x} = {y}.tanh()",
    "{x} = {y}[:]",
    "{x} = {linear}({y})",
    "{x} = self.drop({y})",
    "{x} = F.dropout({y}, 0.25)",
    "{x} = {y}{cast}.to(self.gain.dtype)",
    "{x} = {y} if self.flag else {z}",
    "n = {x}.shape[0]",
    "{linear}({x})",
    "{norm}({x})",
    "if self.flag:;     {x} = {y} * 0.5",
    "if self.coin:;     {x} = -{x}",
]
DISTURBING = [
    "{x} += {y}",
    "{x} *= 0.5",
    "{x}.mul_(0.5)",
    "{x}[0] = {y}[1]",
    "{x}.data.mul_(0.5)",
    "{x}[0].data.neg_()",
    "{x}.data = {x}.data * 0.5",
    "{x}.detach().add_(1)",
    "{x} = {x}.detach()",
    "F.silu({x}, True)",
    "{x} = self.spoil({y})",
    "self.kept = {x}",
    "self.poke()",
    "self.poked",
    "with torch.no_grad():;     self.logged = ({x} ** 2).mean()",
    "with torch.no_grad():;     {x}.add_(0.5)",
    "with torch.no_grad():;     @",
    "with torch.autocast({x}.device.type, torch.float16, enabled=self.flag):;     @",
    "was = torch.is_grad_enabled(); torch.set_grad_enabled(False); {x} = {y} * 1; torch.set_grad_enabled(was)",
    "if {x}.requires_grad:;     {x}.register_hook(lambda gradient: 2 * gradient)",
    "if self.flag:;     @; else:;     ~",
    "for _ in range(2):;     @",
    "try:;     @;     self.missing; except AttributeError:;     ~",
    "if self.fails:;     raise ValueError",
]
USES = ("training", "stepped", "inference", "autocast", "reentrant", "checkpoint")


def lines_of(template, draw, depth=0):
    """`@` is a site, inside a statement of several lines."""
    choices = {
        "norm": ["self.rms", "self.layer", "self.one_plus"],
        "linear": ["self.first", "self.second"],
        "other": ["self.first", "self.second", "self.drop", "self.spoil"],
        "act": ["self.act", "self.act", "F.silu", "torch.sigmoid", "self.long"],
        "cast": [".float()", ".to(self.narrow)", ".to(self.gain.dtype)"],
    }
    names = {name: draw.choice("aabbccdr") for name in "xyz"}
    for line in template.split("; "):
        indent, line = line[: len(line) - len(line.lstrip())], line.lstrip()
        if line in "~@":
            pools = [SITES] if line == "@" else [["pass"], ["pass"], HARMLESS, DISTURBING]
            inner = draw.choice(draw.choice(pools) if depth < 2 else HARMLESS)
            yield from (indent + each for each in lines_of(inner, draw, depth + 1))
            continue
        for kind, options in choices.items():
            while f"{{{kind}}}" in line:
                line = line.replace(f"{{{kind}}}", draw.choice(options), 1)
        yield indent + line.format(**names)


def source_of(draw):
    templates = [draw.choice(SITES) for _ in range(draw.randint(1, 3))]
    templates += [
        draw.choice(draw.choice([HARMLESS, DISTURBING])) for _ in range(draw.randint(0, 3))
    ]
    draw.shuffle(templates)
    lines = [line for template in templates for line in lines_of(template, draw)]
    lines.append(f"return {', '.join(draw.sample('abcdr', draw.randint(2, 5)))}")
    return source_with(lines)


def source_with(lines):
    return HEAD + textwrap.indent("\n".join(lines), " " * 8) + "\n"


def halve_output(module, inputs, output):
    return output * 0.5


def halve_input(module, inputs):
    inputs[0].data.mul_(0.5)


class Parts(nn.Module):
    """What the generated methods call."""

    def __init__(self, draw):
        super().__init__()
        width = SHAPE[-1]
        self.rms, self.layer, self.one_plus = RMS(width), nn.LayerNorm(width), OnePlusRMS(width)
        self.first, self.second = nn.Linear(width, width), nn.Linear(width, width, bias=False)
        activations = [nn.SiLU(), nn.GELU(), nn.Sigmoid(), nn.ReLU(), nn.Tanh(), nn.SiLU(True)]
        self.act, self.long = draw.choice(activations), TanhGELU()
        self.drop = nn.Dropout(0.25, inplace=draw.random() < 0.2)
        self.spoil = nn.Sequential(nn.SiLU(inplace=True), nn.Linear(width, width))
        self.gain = nn.Parameter(torch.ones(width))
        angles = torch.randn(SHAPE[1:])
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())
        self.flag, self.fails, self.kept = draw.random() < 0.6, draw.random() < 0.2, None
        self.narrow = draw.choice([torch.float32, HALF])

    def hook(self, draw):
        child = draw.choice([self.rms, self.layer, self.first, self.second, self.act])
        if (kind := draw.choice(["output", "input", "keep"])) == "input":
            child.register_forward_pre_hook(halve_input)
        else:
            child.register_forward_hook(halve_output if kind == "output" else self.keep)

    def keep(self, module, inputs, output):
        self.kept = output

    def poke(self):
        if self.kept is not None:
            self.kept.data.mul_(0.5)

    poked = property(poke)

    @property
    def coin(self):
        return torch.rand(()).item() < 0.5


def run(module, inputs, use):
    """The outputs, the gradients and the generators' states, or where it raised and what."""
    torch.manual_seed(1)
    leaves = [x.detach().requires_grad_(x.requires_grad) for x in inputs]
    module.zero_grad()

    def forward(*tensors):
        module.kept = None
        with torch.autocast(DEVICE, HALF, enabled=use == "autocast"):
            return tuple(y * 1 for y in module(*[t * 1 for t in tensors]))

    found = {}
    try:
        with torch.inference_mode(use == "inference"):
            if use in ("reentrant", "checkpoint"):
                outputs = checkpoint(forward, *leaves, use_reentrant=use == "reentrant")
            else:
                outputs = forward(*leaves)
        found = {f"output {i}": y.detach() for i, y in enumerate(outputs)}
        found["trained"] = [y.requires_grad for y in outputs]
        found["generator"] = [torch.rand(2, device=d).tolist() for d in {"cpu", DEVICE}]
        if use == "stepped":
            with torch.no_grad():
                module.one_plus.weight.mul_(2), module.cos.mul_(1), module.layer.bias.mul_(1)
        if losses := [
            (y.float() * torch.randn(SHAPE, device=DEVICE)).sum()
            for y in outputs
            if y.requires_grad
        ]:
            sum(losses).backward()
        tensors = {"a": leaves[0], "b": leaves[1], **dict(module.named_parameters())}
        found |= {f"gradient of {name}": t.grad for name, t in tensors.items()}
    except Exception as error:
        found["error"] = type(error), str(error).partition("\n")[0][:60]
    return found


def has_no_true_gradient(stock, inputs, use):
    """Whether stock's own backward would read a tensor that has changed since it was saved."""
    saved = []

    def pack(tensor):
        saved.append((tensor, tensor._version, tensor.detach().clone()))
        return saved[-1][-1]

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        run(stock, inputs, use if use in ("stepped", "autocast") else "training")
    return any(t._version != version or not torch.equal(t, then) for t, version, then in saved)


def difference(ours, theirs, tolerance):
    if ours.get("error") != theirs.get("error"):
        return f"error: {ours.get('error')}, but stock has {theirs.get('error')}"
    sizes = [t.float().norm().item() for t in theirs.values() if torch.is_tensor(t)]
    for name, expected in theirs.items():
        actual = ours[name]
        if not (torch.is_tensor(actual) and torch.is_tensor(expected)):
            if type(actual) is not type(expected) or actual != expected:
                return f"{name}: {type(actual).__name__}, but stock has {type(expected).__name__}"
        elif (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
            return f"{name}: {actual.dtype}, but stock has {expected.dtype}"
        elif all(map(math.isfinite, sizes)):
            # A gradient that cancels to nothing has only the rounding errors of the others.
            error = (actual.float() - expected.float()).norm().item()
            if not error <= tolerance * (expected.float().norm().item() + 0.05 * max(sizes)):
                return f"{name}: off by {error:.3g}, where stock's norm is {expected.norm():.3g}"
    return ""


class Verdict(NamedTuple):
    """`counts` has the sites that ran, those that were fused, and how far the method was compared."""

    seed: int
    difference: str
    counts: collections.Counter


def load(source, seed, folder):
    path = Path(folder, f"generated_{seed}.py")
    path.write_text(source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(code := importlib.util.module_from_spec(spec))
    return code


def judge(seed, folder, body=None):
    """The seed picks the use, the dtype, the parts and, without a `body`, the method."""
    draw = random.Random(seed)
    source, use = source_with(body.split("; ")) if body else source_of(draw), USES[seed % len(USES)]
    code = load(source, seed, folder)
    torch.manual_seed(seed)
    dtype = HALF if use != "autocast" and draw.random() < 0.4 else torch.float32
    template = randomize(code.Block(draw)).to(DEVICE, dtype)
    for parameter in template.parameters():
        parameter.requires_grad_(draw.random() < 0.85)
    trains, hooks = [True, draw.random() < 0.7], draw.choice([0, 0, 0, 1, 2])
    draw.shuffle(trains)
    recompute, hook_seed = draw.random() < 0.3, draw.random()
    is_exact = dtype is template.narrow is torch.float32 and "autocast" not in use + source

    def build(is_patched):
        module, hook_draw = copy.deepcopy(template), random.Random(hook_seed)
        if is_patched:
            normswap.patch(module, kernel="triton", recompute=recompute)
        for _ in range(hooks):
            module.hook(hook_draw)
        return module

    # Rounding may tip one element over a ReLU's kink. A fault shows on other inputs too.
    for attempt in range(2):
        torch.manual_seed(seed + attempt)
        inputs = [torch.randn(SHAPE).to(DEVICE, dtype).requires_grad_(t) for t in trains]
        patched = build(True)
        ours, theirs = run(patched, inputs, use), run(build(False), inputs, use)
        compared = "raised" if "output 0" not in theirs else "whole"
        if "output 0" in theirs and has_no_true_gradient(build(False), inputs, use):
            compared = "outputs only"
            forward = [name for name in theirs if name != "error" and "gradient" not in name]
            ours, theirs = [
                {n: each[n] for n in forward} if "output 0" in each else each
                for each in (ours, theirs)
            ]
        found = difference(ours, theirs, 2e-4 if is_exact else 0.02)
        if "off by" not in found:
            break
    report = normswap.report(patched)
    entries = [
        e for e in (*report.fused, *report.unfused, *report.sites) if e.computes != "recompute"
    ]
    fused = sum(entry.backend == "triton" and not entry.reason for entry in entries)
    sites = fused + sum(bool(entry.reason) for entry in entries)
    counts = collections.Counter({"sites": sites, "fused": fused, compared: 1, "retried": attempt})
    return Verdict(
        seed, found and f"seed {seed}, {use}, {dtype}: {found}\n{source[len(HEAD) :]}", counts
    )


def _judge_alone(seed):
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return judge(seed, folder)


def main(first, count, processes=1):
    totals = collections.Counter()
    with contextlib.ExitStack() as stack:
        pool = processes > 1 and stack.enter_context(
            multiprocessing.get_context("spawn").Pool(processes)
        )
        seeds = range(first, first + count)
        for done, verdict in enumerate(
            pool.imap_unordered(_judge_alone, seeds, 10) if pool else map(_judge_alone, seeds), 1
        ):
            totals += verdict.counts + collections.Counter(differences=bool(verdict.difference))
            if verdict.difference:
                print(verdict.difference, flush=True)
            if done % 2000 == 0 or done == count:
                print(f"{done} methods: {dict(totals)}", flush=True)
    return bool(totals["differences"])


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
