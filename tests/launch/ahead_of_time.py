"""Compiles kernels without a GPU. It runs as a script, because the interpreter must be off."""

import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

from normswap.experts import launches as experts
from normswap.experts.gate import ExpertGate, GateNumbers
from normswap.integrations.bitsandbytes import Format
from normswap.launch import pointwise
from normswap.launch.compile import DeviceProperties
from normswap.launch.copy import copies
from normswap.launch.plan import describe_backward, describe_forward
from normswap.layout import TensorMeta
from normswap.lora import launches as lora
from normswap.lora.quantised.launches import dequantise
from normswap.spec import (
    DIFFERENTIABLE,
    Activate,
    Add,
    Dropout,
    Gate,
    GateInput,
    Multiply,
    Normalize,
    Quantizer,
    Rotate,
    Round,
    Spec,
    Times,
)
from normswap.unpad import launches as unpad

BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
CARDS = {
    "sm_75": DeviceProperties(GPUTarget("cuda", 75, 32), 40, 65_536, 0.32e12),
    "sm_80": DeviceProperties(GPUTarget("cuda", 80, 32), 108, 166_912),
    "sm_86": DeviceProperties(GPUTarget("cuda", 86, 32), 82, 101_376),
    "sm_89": DeviceProperties(GPUTarget("cuda", 89, 32), 58, 101_376, 0.3e12),
    "sm_90": DeviceProperties(GPUTarget("cuda", 90, 32), 132, 232_448, 3.35e12),
    "sm_90, fast memory": DeviceProperties(GPUTarget("cuda", 90, 32), 132, 232_448, 4.8e12),
    "sm_120": DeviceProperties(GPUTarget("cuda", 120, 32), 170, 101_376, 1.79e12),
    "gfx942": DeviceProperties(GPUTarget("hip", "gfx942", 64), 304, 65_536),
}
KNOWN_SPILLS = {("usual_configurations", "sm_75"): 32, ("usual_configurations", "sm_120"): 56}
"""The most bytes a thread, in LayerNorm's backward at a few widths. Nothing else may spill."""

RMS, LAYER = Normalize(False, 1e-5), Normalize(True, 1e-5)
WEIGHT, BIAS = Multiply("weight"), Add("bias")


def view(shape, dtype=BF16, order=None):
    return TensorMeta(shape, (), dtype, torch.device("cuda", 0)).dense(order)


def launches(card, spec, x, **others):
    """The forward's and the backward's. Operands that are not in `others` get a usual shape."""
    parameter = view(tuple(x.shape[axis] for axis in spec.parameter_axes), spec.out_dtype)
    usual = dict.fromkeys(("weight", "bias", "input_bias"), parameter)
    usual |= {"residual": x.dense(None, spec.residual_dtype), "seed": view((), torch.int64)}
    names = ["x", *[name for stage in spec.stages for name in stage.operands]]
    operands = {name: (usual | others).get(name, x) for name in names}
    forward = describe_forward(spec, operands, card)
    saved = {
        n: v for n, v in (operands | forward.writes).items() if n in {*spec.saved, *forward.kept}
    }
    upstream = {
        f"d{n}": forward.writes[n].dense(spec.layout, d)
        for n, d in (("y", spec.out_dtype), ("residual_out", spec.residual_dtype))
        if d
    }
    wanted = [name for name in DIFFERENTIABLE if name in operands]
    return (
        forward.launches
        + describe_backward(spec, operands, saved | upstream, wanted, card).launches
    )


def norm(card, shape, normalize, dtype=BF16, residual=None, before=(), after=None, **options):
    """`residual` is that tensor's dtype."""
    prologue = (*before, Add("residual"), Round(residual)) if residual else before
    epilogue = after or ((WEIGHT, BIAS) if normalize.centered else (WEIGHT,))
    spec = Spec(
        (1,), residual or dtype, prologue, normalize, epilogue, residual_dtype=residual, **options
    )
    return launches(card, spec, view(shape, dtype))


def rotation(
    card, head, normalize=None, axes=(3,), rotary_dim=None, pairing="halves", per_pair=False
):
    rotate = Rotate(head, rotary_dim or head, pairing, per_pair, False, (0, 2))
    epilogue = (Round(BF16), WEIGHT, Round(BF16), rotate) if normalize else (rotate,)
    spec = Spec(axes, BF16, (), normalize, epilogue, layout=(0, 2, 1, 3))
    table = view((1, 99, rotate.rotary_dim // (1 + per_pair)))
    return launches(card, spec, view((4, 12, 99, head), order=spec.layout), cos=table, sin=table)


def gated(card, function, dtype=BF16):
    spec = Spec((1,), dtype, epilogue=(Activate(function), Round(dtype), Multiply("gate")))
    return launches(card, spec, view((99, 3072), dtype))


def modulated(card, width):
    prologue = (Multiply("branch_gate"), Round(BF16), Add("residual"), Round(BF16))
    epilogue = (Round(BF16), Multiply("scale", 1.0, BF16), Round(BF16), Add("shift"))
    spec = Spec((2,), BF16, prologue, LAYER, epilogue, residual_dtype=BF16)
    small = dict.fromkeys(("branch_gate", "scale", "shift"), view((4, 1, width)))
    return launches(card, spec, view((4, 99, width)), **small)


def group_norm(card, shape, order=None, layout=None, dtype=BF16):
    epilogue = (WEIGHT, BIAS, Round(dtype), Activate("silu"))
    spec = Spec((1, 2, 3), dtype, (), Normalize(True, 1e-5, 32), epilogue, True, layout)
    return launches(card, spec, view(shape, dtype, order))


def every_feature(card):
    int8 = Quantizer(torch.int8, "multiply", 2.0, -127, 127, "away")
    yield from norm(card, (99, 768), LAYER, residual=FP32)
    yield from norm(card, (99, 1), RMS, FP16, after=(Round(FP16), Multiply("weight", 1.0, FP16)))
    yield from norm(card, (99, 512), Normalize(False, 1e-5, 4), before=(Gate("silu"),))
    yield from norm(card, (99, 50), LAYER, FP32, after=(WEIGHT, Gate("sigmoid")))
    yield from norm(card, (8, 96, 56), LAYER, FP64, after=(WEIGHT, BIAS, GateInput()))
    unit = Normalize(False, 1e-5, clamps=True, to_unit_length=True)
    yield from norm(card, (99, 48), unit, after=(Times(2.0), WEIGHT))
    paddle = {
        "residual": BF16,
        "before": (Dropout(0.1, 1.1), Add("input_bias")),
        "statistics": True,
    }
    yield from norm(card, (99, 64), LAYER, quant=int8, **paddle)
    yield from norm(card, (99, 100_000), LAYER, quant=int8._replace(scaling="row"), **paddle)
    if card.has_fp8:
        for scaling, fake in (("row", False), ("divide", True)):
            fp8 = Quantizer(torch.float8_e4m3fn, scaling, 1.0, -448, 448, fake=fake)
            yield from norm(card, (99, 64), RMS, quant=fp8)
    yield from rotation(card, 64, rotary_dim=32, pairing="interleaved", per_pair=True)
    yield from rotation(card, 64, pairing="unzipped", per_pair=True)
    yield from rotation(card, 64, RMS, axes=(1, 3))
    yield from gated(card, "gelu", FP64)
    yield from gated(card, "relu")
    yield from norm(card, (99, 64), LAYER, after=(WEIGHT, BIAS, Round(BF16), Activate("relu")))
    yield from norm(card, (99, 64), RMS, before=(Gate("relu"),))
    yield from group_norm(card, (2, 320, 9, 9), (0, 2, 3, 1), dtype=FP32)
    for dtype in (BF16, FP32, FP64):
        x = view((64, 48), dtype)
        draws = {"out": x, "mean": x._replace(strides=(0, 1)), "seed": view((), torch.int64)}
        for views in (draws, {"out": x}):
            yield pointwise.launch(pointwise.IO(**views), pointwise.Numbers(), card)


def usual_configurations(card):
    for width in (128, 576, 768, 1024, 1152, 2048, 3584, 4096, 5120, 8192):
        for normalize in (RMS, LAYER):
            yield from norm(card, (999, width), normalize)
        yield from norm(card, (999, width), LAYER if width <= 1024 else RMS, residual=BF16)
    for width in (768, 2048, 4096):
        normalize = LAYER if width <= 1024 else RMS
        yield from norm(card, (999, width), normalize, residual=FP32)
    yield from norm(card, (999, 16384), RMS)
    yield from norm(card, (999, 12288), LAYER)
    for channels in (96, 256):
        yield from norm(card, (8, channels, 3136), LAYER)


def usual_fusions(card):
    for head, normalize in ((64, None), (128, RMS), (256, RMS)):
        yield from rotation(card, head, normalize)
    for function in ("silu", "gelu_tanh"):
        yield from gated(card, function)
    for width in (1536, 3072):
        yield from modulated(card, width)
    for shape in ((8, 128, 256, 256), (16, 320, 64, 64)):
        yield from group_norm(card, shape)
    yield from group_norm(card, (8, 128, 256, 256), (0, 2, 3, 1))


def usual_lora(card):
    sizes, at, threads = (99, 4096), (8, 16), 2048 * card.processors
    yield lora.down(*sizes, 0, BF16, FP32, True, True, 1.1, threads, 4)
    yield lora.apply(99 * 4096, BF16, FP32, 1.1)
    if card.target.backend == "cuda":
        table = tuple(range(-8, 8))
        for group, through, dtype in ((256, None, BF16), (0, BF16, FP16), (256, None, FP32)):
            yield dequantise(2**24, Format("nf4", 64, group, BF16), table, through, dtype)
    if not card.has_tensor_cores:
        return
    for rank, source, vector in (
        (16, BF16, 4),
        (16, FP32, 4),
        (16, BF16, 8),
        (32, FP32, 4),
        (64, FP32, 4),
    ):
        for writes in (False, True):
            yield lora.down(*sizes, rank, source, BF16, writes, writes, 1.1, threads, vector)
    for rank in (16, 64):
        yield lora.down(*sizes, rank, BF16, BF16, False, True)
    yield lora.down(99, 24, 4, FP16, FP16, False, False)
    for rank in (4, 16, 128):
        yield lora.up(*sizes, rank, at, BF16, 1.1, True)
    for rank, has_addend in ((4, False), (16, True), (64, True)):
        yield lora.cast(4096, 1024, rank, FP32, FP32, BF16)
        yield lora.up(*sizes, rank, at, BF16, 1.1, False, has_addend)
    for rank in (4, 16, 32, 64):
        yield lora.up_backward(*sizes, rank, at, BF16, True, True)
        for has_mask in (False, True):
            yield lora.down_backward(*sizes, rank, BF16, True, True, 1.1, has_mask)
    for wanted in ((False, True), (True, False)):
        yield lora.up_backward(*sizes, 16, at, BF16, *wanted)
        yield lora.down_backward(*sizes, 16, BF16, *wanted)
    for rank in (5, 16):
        yield lora.add_up(rank, *lora.up_backward_partials(*sizes, rank), BF16, FP32, 1.1)


def usual_experts(card):
    def given(names, dtype=BF16):
        others = {"dweights": FP32, "order": torch.int64, "place": torch.int64}
        others |= {"experts": torch.int16, "ends": torch.int32}
        return tuple((name, others.get(name, dtype)) for name in names.split())

    for width, choices in ((2048, 8), (2880, 4), (24, 2)):
        for rest in ("place", "place more", "weights", "place experts weights bias more"):
            yield experts.collect(given(f"out x {rest}"), 99, width, choices)
            rest += " x dweights" * ("weights" in rest)
            yield experts.spread(given(f"out y {rest}"), 99, width, choices)
        yield experts.per_expert((("out", FP32), *given("x ends")), 32, width, 16)
    clamps = GateNumbers(1.702, 1.0, None, 7.0, None, None, -7.0, 7.0)
    for width, gate, dtype, rest in (
        (768, ExpertGate("halves", "silu"), BF16, "weights"),
        (768, ExpertGate("halves", "silu"), BF16, "weights more more_y"),
        (2880, ExpertGate("interleaved", "silu", False, clamps), BF16, "bias"),
        (24, ExpertGate("interleaved", "gelu", True, GateNumbers(result_high=1.0)), FP32, "more"),
        (1856, ExpertGate("whole", "relu2"), FP16, "weights"),
        (24, ExpertGate("whole", "identity"), BF16, "bias"),
        (24, ExpertGate("halves", "relu"), BF16, "bias"),
    ):
        for backward in ("", "y dweights" if "weights" in rest else "y"):
            names = f"out x order experts {rest} {backward}"
            yield experts.gate(given(names, dtype), 99, width, gate)


def usual_moves(card):
    for width, dtype in ((4096, BF16), (24, FP16), (768, FP32)):
        yield unpad.take_rows(99, width, dtype)
    for count in (2, 32):
        yield copies((1001,) * count)


def spilled_bytes(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        usage = subprocess.check_output([tool, "-res-usage", cubin.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


if __name__ == "__main__":
    what, card = sys.argv[1], CARDS[sys.argv[2]]
    known = KNOWN_SPILLS.get((what, sys.argv[2]), 0)
    for launch in globals()[what](card):
        compiled, constants = launch.compile(card), launch.arguments[-1]
        if compiled.metadata.shared > card.shared_memory:
            print("needs too much shared memory:", constants)
        elif card.target.backend == "cuda" and launch.scalars(compiled) is None:
            print("takes other parameters than we pass:", constants)
        elif " tt.dot " in compiled.asm["ttir"] and "mma." not in compiled.asm["ptx"]:
            print("multiplies without tensor cores:", constants)
        elif what.startswith("usual") and (spilled := spilled_bytes(compiled)) > known:
            print(f"spills {spilled} bytes:", launch.warps, constants)
        else:
            print("ok")
