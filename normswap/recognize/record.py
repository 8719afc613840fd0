"""Recording a module's `forward` as a list of operators, and replaying it in float64.

Sampling cannot see a clamp that rarely bites; a list of operators can. Only smooth arithmetic,
reductions, casts and reshapes are accepted, and two smooth formulas that agree on random points
are the same formula. Recording never looks at values, so it runs on any device without waiting.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from normswap.layout import View, memory_order
from normswap.reference import default_rms_eps
from normswap.torch_internals import TorchDispatchMode, unobserved

NATIVE = {"native_layer_norm", "_fused_rms_norm"}
REDUCTIONS = {"mean", "sum", "var", "var_mean", "std", "std_mean", "linalg_vector_norm"} | NATIVE
_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "neg", "reciprocal", "addcmul"}
_ARITHMETIC |= {"pow", "sqrt", "rsqrt", "silu", "sigmoid"}
_ROOTS = {"rsqrt", "sqrt", "pow", "std", "std_mean", "linalg_vector_norm"}
_RESHAPES = {"view", "_unsafe_view", "_reshape_alias"}
_KEEP_ORDER = {"_to_copy", "clone", "alias", "detach", "squeeze", "unsqueeze"} | _RESHAPES
_MOVES = {"permute", "transpose", "t", "expand"} | _KEEP_ORDER
_SMOOTH = REDUCTIONS | _ARITHMETIC | _MOVES

_SIZE_READS = {"shape", "size", "numel", "nelement", "__len__", "nbytes"}
_SIZE_READS |= {"stride", "is_contiguous", "storage_offset"}
_WRITES = "it writes to its input, a parameter or a buffer"
_FORBIDDEN = {
    **dict.fromkeys(("detach", "detach_", "data"), "detaches a value from the gradient"),
    **dict.fromkeys(("register_hook", "retain_grad"), "hooks a gradient"),
    **dict.fromkeys(("requires_grad", "grad_fn", "is_leaf"), "depends on autograd's state"),
    **dict.fromkeys(
        ("item", "tolist", "numpy", "data_ptr", "__bool__", "__float__", "__int__"),
        "reads a tensor's value in Python",
    ),
}


class Refusal(Exception):
    """Why a module, or one call of it, must stay as it is."""

    is_norm_like = False


class Unrunnable(Refusal):
    """The forward itself raised on these inputs."""


@dataclass(frozen=True)
class Value:
    """A tensor in a program.

    Attributes:
        origin: the first value that held these numbers, before casts and reshapes.
        sources: the inputs that it depends on.
        precision: the narrowest dtype that these numbers went through.
    """

    index: int
    origin: int
    sources: frozenset[str]
    precision: torch.dtype
    numel: int


class Step(NamedTuple):
    name: str
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[Value]

    @property
    def operands(self) -> list[Any]:
        return [*self.args, *self.kwargs.values()]

    @property
    def values(self) -> list[Value]:
        return [operand for operand in self.operands if isinstance(operand, Value)]


@dataclass
class Program:
    """What one call did. `saves_input`: autograd kept `x` itself, not a copy."""

    inputs: dict[str, View]
    steps: list[Step] = field(default_factory=list)
    result: int = 0
    out_dtype: torch.dtype = torch.float32
    layout: tuple[int, ...] | None = None
    reads_sizes: bool = False
    saves_input: bool = False

    @property
    def computing_steps(self) -> list[Step]:
        return [step for step in self.steps if step.name not in _MOVES]

    @property
    def is_norm_like(self) -> bool:
        """Whether it scales by the root of a reduction."""
        names = [step.name for step in self.steps]
        after = names[min([names.index(n) for n in REDUCTIONS if n in names], default=len(names)) :]
        return bool(NATIVE & set(names) or (_ROOTS & set(after) and {"mul", "div"} & set(after)))

    def replay(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """The same operators on float64 CPU tensors, without any rounding."""
        known = dict(enumerate(inputs[name] for name in self.inputs))
        for step in self.steps:
            args: list[Any] = [known[a.index] if isinstance(a, Value) else a for a in step.args]
            kwargs = {key: a for key, a in step.kwargs.items() if key != "dtype"}
            if step.name == "_to_copy":
                result = args[0].clone()
            elif step.name in _RESHAPES:
                result = args[0].reshape(args[1])
            else:
                result = step.op(*args, **kwargs)
            results = result if isinstance(result, tuple) else (result,)
            known.update({out.index: t for out, t in zip(step.outputs, results, strict=True)})
        return known[self.result]

    def outline(self) -> list[Any]:
        """What must not change with the row count: all but casts, reshapes and sizes."""
        steps = [step for step in self.steps if step.name not in _KEEP_ORDER | {"expand"}]
        return [
            (step.op, [a.origin if isinstance(a, Value) else a for a in step.operands])
            + ((step.values[0].numel // step.outputs[0].numel,) if step.name in REDUCTIONS else ())
            for step in steps
        ] + [self.out_dtype]


def record(forward: Callable[[dict[str, Tensor]], Any], inputs: dict[str, View]) -> Program:
    """Runs `forward` on uninitialised tensors like `inputs`. Raises `Refusal` if it is unfit."""
    program, grad_enabled = Program(inputs), torch.is_grad_enabled()
    saved: list[Tensor] = []
    with unobserved(), torch.set_grad_enabled(grad_enabled):
        tensors = {
            name: torch.empty_strided(v.shape, v.strides, dtype=v.dtype, device=v.device)
            for name, v in inputs.items()
        }
        for tensor in tensors.values():
            tensor.requires_grad_()
        recorder = _Recorder(program, tensors)
        keep = torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: tensors["x"])
        try:
            with keep, _Watcher(recorder, grad_enabled), recorder:
                output = forward(dict(tensors))
        except Exception as error:
            if recorder.refusal or isinstance(error, Refusal):
                raise recorder.refusal or error from None
            # Autograd stops a write to one of our leaves before it becomes an operator.
            if "leaf Variable" in str(error):
                raise Refusal(_WRITES) from None
            raise Unrunnable(f"{type(error).__name__}: {error}") from None
    if recorder.refusal:
        raise recorder.refuse("")
    if not isinstance(output, Tensor):
        raise recorder.refuse(f"it returns a {type(output).__name__}, not one tensor")
    if output.shape != tensors["x"].shape or id(output) not in recorder.values:
        raise Refusal("its output does not have the shape of its input")
    _check_backward(output)
    program.result = recorder.values[id(output)].index
    program.out_dtype = output.dtype
    program.layout = None if output.is_contiguous() else memory_order(output.shape, output.stride())
    program.saves_input = any(_shares_memory(tensor, tensors["x"]) for tensor in saved)
    return program


def _check_backward(output: Tensor) -> None:
    nodes, seen = [output.grad_fn], set()
    while nodes:
        node = nodes.pop()
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            raise Refusal("it has a hand-written backward")
        if node is not None and node not in seen:
            seen.add(node)
            nodes += [parent for parent, _ in node.next_functions]


def _shares_memory(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage() is b.untyped_storage()


class _Recorder(TorchDispatchMode):
    def __init__(self, program: Program, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        self.program, self.inputs = program, list(tensors.values())
        self.refusal: Refusal | None = None
        self.values: dict[int, Value] = {}
        self._alive: list[Tensor] = []
        self._origins = 0
        self._dtypes = {torch.float32, torch.float64, *[t.dtype for t in self.inputs]}
        if torch.is_autocast_enabled(device := self.inputs[0].device.type):
            self._dtypes.add(torch.get_autocast_dtype(device))
        for name, tensor in tensors.items():
            self._add(tensor, frozenset([name]))

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Saves importing Dynamo, which takes a second. Nothing is recorded while compiling."""
        return "torch._dynamo" in sys.modules

    def refuse(self, reason: str) -> Refusal:
        """Remembered as well as raised, in case the forward catches it."""
        self.refusal = self.refusal or Refusal(reason)
        self.refusal.is_norm_like = self.program.is_norm_like
        return self.refusal

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        if name.endswith("_") and any(_shares_memory(args[0], t) for t in self.inputs):
            raise self.refuse(_WRITES)
        name = name.removesuffix("_")
        if name not in _SMOOTH or kwargs.get("rounding_mode") or "out" in kwargs:
            refusal = self.refuse(
                f"it uses the operator `{name}`, which is no part of a plain norm"
            )
            # Going on past a cheap operator shows whether this is worth reporting as a norm.
            if not (op.is_view or torch.Tag.pointwise in op.tags):
                raise refusal
            result = op(*args, **kwargs)
            for tensor in result if isinstance(result, (tuple, list)) else (result,):
                self._add(tensor, frozenset())
            return result
        if name == "_fused_rms_norm" and (len(args) < 4 or args[3] is None):
            args = (*(*args, None)[:3], default_rms_eps(args[0].dtype))
        step = Step(name, op, tuple(map(self._symbol, args)), {}, [])
        step.kwargs.update({key: self._symbol(value) for key, value in kwargs.items()})

        result = op(*args, **kwargs)
        sources = frozenset().union(*[value.sources for value in step.values])
        for tensor in result if isinstance(result, tuple) else (result,):
            if tensor.dtype not in self._dtypes or tensor.device != self.inputs[0].device:
                raise self.refuse(f"it converts a value to {tensor.dtype} on {tensor.device.type}")
            step.outputs.append(self._add(tensor, sources, step if name in _MOVES else None))
        self.program.steps.append(step)
        return result

    def _symbol(self, argument: Any) -> Any:
        if not isinstance(argument, Tensor):
            return argument
        if id(argument) not in self.values:
            raise self.refuse("it reads a tensor that is neither its input, weight nor bias")
        return self.values[id(argument)]

    def _add(self, tensor: Tensor, sources: frozenset[str], move: Step | None = None) -> Value:
        precision, moved = tensor.dtype, move and move.values[0]
        if moved and moved.precision.itemsize < precision.itemsize:
            precision = moved.precision
        if move and moved and move.name in _KEEP_ORDER | {"expand"}:
            origin = moved.origin
        else:
            origin = self._origins = self._origins + 1
        value = Value(len(self._alive), origin, sources, precision, tensor.numel())
        self.values[id(tensor)] = value
        self._alive.append(tensor)
        return value


class _Watcher(TorchFunctionMode):
    """Sees what never becomes an operator: attribute reads, hooks and changes of grad mode."""

    def __init__(self, recorder: _Recorder, grad_enabled: bool) -> None:
        super().__init__()
        self.recorder, self.grad_enabled = recorder, grad_enabled

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            name = getattr(func.__self__, "__name__", "")
        if name in _FORBIDDEN:
            refusal = self.recorder.refuse(f"it {_FORBIDDEN[name]}")
            if name not in ("detach", "data"):
                raise refusal
        if torch.is_grad_enabled() != self.grad_enabled:
            self.recorder.refuse("it computes under no_grad or has a hand-written backward")
        if name in _SIZE_READS:
            value = self.recorder.values.get(id(args[0] if args else None))
            self.recorder.program.reads_sizes |= not value or bool(value.sources & {"x", "gate"})
        return func(*args, **(kwargs or {}))
