"""Compiles kernels without a GPU. It runs as a script, because the interpreter must be off."""

import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

from normswap.kernels import pointwise as elementwise
from normswap.launch.compile import Card
from normswap.launch.plan import BackwardPlan, ForwardPlan
from normswap.layout import View
from normswap.spec import NormSpec, Quantizer

BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
CARDS = {
    "sm_80": Card(GPUTarget("cuda", 80, 32), 108, 166_912),
    "sm_86": Card(GPUTarget("cuda", 86, 32), 82, 101_376),
    "sm_90": Card(GPUTarget("cuda", 90, 32), 132, 232_448),
    "gfx942": Card(GPUTarget("hip", "gfx942", 64), 304, 65_536),
}


def view(shape, dtype):
    return View(shape, (), dtype, torch.device("cuda", 0)).dense()


def launches(card, shape, centered, dtype=BF16, residual=None, input_bias=False, **options):
    """The forward's and the backward's. `residual` is that tensor's dtype."""
    wide = residual or dtype
    spec = NormSpec(centered, (1,), 1e-5, wide, **options)
    x, total, parameter = view(shape, dtype), view(shape, wide), view(shape[1:2], wide)
    bias, dtotal = parameter if centered else None, residual and total
    gate = x if spec.gate in ("before", "after") else None
    seed = view((), torch.int64) if spec.dropout else None
    extra = parameter if input_bias else None
    forward = ForwardPlan(spec, [x, parameter, bias, dtotal, gate, extra, None, seed], card)
    upstream = [None, x, x, x, None] if spec.copy_dtype else [total, None, None, None, None]
    saved = [total, parameter, bias, gate, None, seed]
    return (
        forward.launches + BackwardPlan(forward, [*upstream, dtotal, *saved], [True] * 6).launches
    )


def every_feature(card):
    int8 = Quantizer(torch.int8, "multiply", 2.0, -127, 127, "away")
    yield from launches(card, (99, 768), True, residual=FP32, copy_dtype=BF16)
    yield from launches(
        card, (99, 1), False, FP16, weight_offset=1.0, round_weight=FP16, round_normed=FP16
    )
    yield from launches(card, (99, 512), False, gate="before", groups=4)
    yield from launches(card, (99, 50), True, FP32, gate="after", activation="sigmoid")
    yield from launches(card, (8, 96, 56), True, FP64, gate="self")
    paddle = {"residual": BF16, "input_bias": True, "residual_scale": 0.5, "statistics": True}
    yield from launches(card, (99, 64), True, dropout=0.1, quant=int8, **paddle)
    yield from launches(
        card, (99, 100_000), True, dropout=0.1, quant=int8._replace(scaling="row"), **paddle
    )
    if card.has_fp8:
        for scaling, fake in (("row", False), ("divide", True)):
            fp8 = Quantizer(torch.float8_e4m3fn, scaling, 1.0, -448, 448, fake=fake)
            yield from launches(card, (99, 64), False, quant=fp8)
    seed = view((), torch.int64)
    for dtype in (BF16, FP32, FP64):
        x = view((64, 48), dtype)
        yield elementwise.plan(
            "normal", [x, x._replace(strides=(0, 1)), None, seed], (0.0, 1.0), card
        )
        yield elementwise.plan("logit", [x], (0.1,), card)


def usual_configurations(card):
    for width in (128, 576, 768, 1024, 1152, 2048, 3584, 4096, 5120, 8192):
        for centered in (False, True):
            yield from launches(card, (999, width), centered)
        yield from launches(card, (999, width), width <= 1024, residual=BF16)
    for width in (768, 2048, 4096):
        yield from launches(card, (999, width), width <= 1024, residual=FP32, copy_dtype=BF16)
    yield from launches(card, (999, 16384), False)
    for channels in (96, 256):
        yield from launches(card, (8, channels, 3136), True)


def spilled_bytes(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        usage = subprocess.check_output([tool, "-res-usage", cubin.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


if __name__ == "__main__":
    what, card = sys.argv[1], CARDS[sys.argv[2]]
    for launch in globals()[what](card):
        compiled, constants = launch.compile(card), launch.arguments[-1]
        if compiled.metadata.shared > card.shared_memory:
            print("needs too much shared memory:", constants)
        elif card.target.backend == "cuda" and launch.scalars(compiled) is None:
            print("takes other parameters than we pass:", constants)
        elif what == "usual_configurations" and (spilled := spilled_bytes(compiled)):
            print(f"spills {spilled} bytes:", launch.warps, constants)
        else:
            print("ok")
