"""Compiling and launching a kernel, and the only file that touches Triton's internals.

`kernel[grid](...)` inspects every argument on every call, which costs more than a small norm
takes to run. Here a launch is described once, and a call only passes pointers.
"""

from __future__ import annotations

import functools
import re
import struct
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from normswap.kernels.jit import INTERPRETED
from normswap.launch import driver, memory
from normswap.launch.driver import Run
from normswap.layout import picker
from normswap.torch_internals import current_stream, without_modes

TRITON_DTYPES = {
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.float32: tl.float32,
    torch.float64: tl.float64,
    torch.float8_e4m3fn: tl.float8e4nv,
    torch.int8: tl.int8,
    torch.int16: tl.int16,
    torch.int32: tl.int32,
    torch.int64: tl.int64,
}
_EXTRAS = ("global_scratch_size", "profile_scratch_size", "instrumentation_mode")
"""A kernel with one of these in its metadata needs Triton's own launcher."""
_INTERPRETER = threading.Lock()
"""Triton's interpreter keeps the current program in a global."""


@dataclass(frozen=True)
class DeviceProperties:
    """What a plan needs to know of a device. `target` is `None` in the interpreter."""

    target: GPUTarget | None
    processors: int
    shared_memory: int
    bandwidth: float = 0.0
    index: int = 0

    @property
    def has_fast_memory(self) -> bool:
        """Whether a norm is instruction-bound, as on an H200. On an H100 it is memory-bound."""
        return self.bandwidth > 30e9 * self.processors

    @property
    def has_fp8(self) -> bool:
        return self.target is None or self.target.backend != "cuda" or self.target.arch >= 89

    @property
    def has_tensor_cores(self) -> bool:
        """Whether `tl.dot` uses them. Before Ampere it compiles to scalar code, which spills."""
        return self.target is None or self.target.backend != "cuda" or self.target.arch >= 80


@functools.cache
def device_properties(device: torch.device) -> DeviceProperties:
    if INTERPRETED:
        return DeviceProperties(None, processors=2, shared_memory=2**20)
    with torch.cuda.device(device), ThreadPoolExecutor() as pool:
        # Triton hashes its own files before it first compiles, and builds its driver now.
        # Each takes a third of a second.
        pool.submit(getattr(triton.runtime.cache, "triton_key", int))
        active = triton.runtime.driver.active
        limits = active.utils.get_device_properties(device.index)
        target = active.get_current_target()
    processors, shared_memory = limits["multiprocessor_count"], limits["max_shared_mem"]
    return DeviceProperties(
        target, processors, shared_memory, memory.bandwidth(device.index), device.index
    )


@dataclass(frozen=True)
class Pointer:
    """A tensor argument whose address is a multiple of `alignment` bytes."""

    name: str
    dtype: torch.dtype
    alignment: int = 16


@dataclass(frozen=True)
class Integer:
    """A run-time integer. The compiled kernel knows only its type and that divisor."""

    value: int
    multiple_of: int = 1
    type: str = "i64"


@dataclass(frozen=True)
class Launch:
    """One kernel launch, with everything except the tensors' addresses.

    `arguments[0]` is a tuple of `Pointer` or `None`. The others nest `Integer`s and floats,
    which are passed at run time, and anything else, which is compiled in. The first `per_call`
    of them are `Integer`s whose values each call passes after its tensors, and are not negative.
    """

    kernel: Any
    grid: tuple[int, int]
    arguments: tuple[Any, ...]
    warps: int = 4
    options: tuple[tuple[str, Any], ...] = ()
    per_call: int = 0

    def compile(self, card: DeviceProperties) -> Any:
        """Triton's compiled kernel. This needs no GPU."""
        constants: list[tuple[Any, Any]] = []
        divisors: list[tuple[Any, int]] = []
        types = _types(self.arguments, (), constants, divisors)
        options = (("num_warps", self.warps), ("enable_fp_fusion", True), *self.options)
        return _compile(self.kernel, types, tuple(constants), tuple(divisors), options, card)

    def bind(self, card: DeviceProperties, places: Mapping[str, int]) -> Run:
        """A function that launches the kernel on the current stream of the current device.

        `places` says where each `Pointer`'s tensor lies in the sequence that it is given.
        """
        pointers = self.arguments[0]
        used = [places[pointer.name] for pointer in pointers if pointer]

        def tensors_of(given: Sequence[Tensor | None]) -> tuple[Any, ...]:
            present = iter(picker(*used)(given))
            return _like(pointers, [pointer and next(present) for pointer in pointers])

        if card.target is None:
            return lambda given, *numbers: self._interpret(tensors_of(given), numbers)
        compiled = self.compile(card)
        if compiled.metadata.shared > card.shared_memory:
            raise NotImplementedError("the kernel needs more shared memory than this card has")

        def through_triton() -> Run:
            values = _values(self.arguments[1 + self.per_call :], lambda value: value)
            with torch.cuda.device(card.index):
                launch = compiled[(*self.grid, 1)]
            return lambda given, *numbers: launch(
                tensors_of(given), *numbers, *values, stream=current_stream(card.index)
            )

        scalars, shared = self.scalars(compiled), compiled.metadata.shared
        if scalars is None or shared > driver.MAX_SHARED_MEMORY or not driver.library():
            return through_triton()
        threads = compiled.metadata.num_warps * card.target.warp_size
        kernel = driver.Function(load(compiled, card.index).handle, card.index, threads, shared)
        return driver.bind(kernel, self.grid, used, scalars, through_triton, self.per_call)

    def scalars(self, compiled: Any) -> list[driver.Scalar] | None:
        """What the kernel takes after its tensors, if its PTX signature confirms that is all."""
        if "ptx" not in compiled.asm or any(getattr(compiled.metadata, n, 0) for n in _EXTRAS):
            return None
        scalars = _scalars(self.arguments[1:])
        declared = _parameter_bits(compiled)
        pointers = len([pointer for pointer in self.arguments[0] if pointer])
        # Triton appends pointers to its scratch memory, of which these kernels have none.
        scalars += [("Q", 0)] * min(len(declared) - pointers - len(scalars), 2)
        bits = [64] * pointers + [8 * struct.calcsize(code) for code, _ in scalars]
        return scalars if bits == declared else None

    def _interpret(self, tensors: Sequence[Tensor | None], numbers: Sequence[int]) -> None:
        import numpy

        io = _like(self.arguments[0], [t if t is None else t.detach() for t in tensors])
        # As constants, integers can bound a loop in every version of the interpreter.
        values = _values(self.arguments[1 + self.per_call :], tl.constexpr)
        # As on a GPU, no dispatch mode sees inside a launch.
        with _INTERPRETER, without_modes(), numpy.errstate(all="ignore"):
            self.kernel[self.grid](io, *map(tl.constexpr, numbers), *values)


def _like(template: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    return type(template)(*items) if hasattr(template, "_fields") else tuple(items)


def _values(argument: Any, integer: Callable[[int], Any]) -> Any:
    if isinstance(argument, tuple):
        return _like(argument, [_values(item, integer) for item in argument])
    return integer(argument.value) if isinstance(argument, Integer) else argument


def _scalars(argument: Any) -> list[driver.Scalar]:
    if isinstance(argument, tuple):
        return [scalar for item in argument for scalar in _scalars(item)]
    if isinstance(argument, Integer):
        return [({"i32": "i", "i64": "q"}[argument.type], argument.value)]
    return [("d", argument)] if isinstance(argument, float) else []


def _types(argument: Any, path: tuple[int, ...], constants: list[Any], divisors: list[Any]) -> Any:
    if isinstance(argument, tuple):
        items = [_types(item, (*path, i), constants, divisors) for i, item in enumerate(argument)]
        return _like(argument, items)
    if isinstance(argument, Pointer):
        divisors.append((path, argument.alignment))
        dtype = TRITON_DTYPES[argument.dtype]
        return "*" + (f"i{dtype.int_bitwidth}" if dtype.is_int() else dtype.name)
    if isinstance(argument, Integer):
        divisors.append((path, argument.multiple_of))
        return argument.type
    if isinstance(argument, float):
        return "fp64"
    constants.append((path, argument))
    return "constexpr"


@functools.cache
def _compile(
    kernel: Any, types: Any, constants: Any, divisors: Any, options: Any, card: DeviceProperties
) -> Any:
    attributes = {path: [["tt.divisibility", n]] for path, n in divisors if n > 1}
    signature = dict(zip(kernel.arg_names, types, strict=True))
    source = ASTSource(kernel, signature, dict(constants), attributes)
    return triton.compile(source, target=card.target, options=dict(options))


@functools.cache
def _parameter_bits(compiled: Any) -> list[int]:
    declaration = compiled.asm["ptx"].partition(".entry")[2].partition(")")[0]
    return [int(bits) for bits in re.findall(r"\.param \.[a-z](\d+)", declaration)]


class Loaded(NamedTuple):
    """A kernel on a device, its registers per thread, and how many it spills."""

    handle: int
    registers: int
    spills: int


@functools.cache
def load(compiled: Any, device: int) -> Loaded:
    with torch.cuda.device(device):
        load_binary = triton.runtime.driver.active.utils.load_binary
        loaded = load_binary(compiled.name, compiled.kernel, compiled.metadata.shared, device)
    return Loaded(*loaded[1:4])
