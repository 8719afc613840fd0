"""Recording a piece of code as a list of operators, and replaying it in float64.

Sampling misses a clamp that is rarely reached; a trace shows it. Only smooth operators are
accepted, and two smooth formulas that agree on random points are the same formula. The two kinks
that real code needs, a floor under a length and a ReLU, must stand where a solver expects them.
Recording never reads values, so it runs on any device without synchronising.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from normswap.layout import TensorMetas, memory_order
from normswap.reasons import Reason, Unsupported
from normswap.recognize.quiet import no_warnings
from normswap.reference import default_rms_eps
from normswap.torch_internals import TorchDispatchMode, unobserved

NATIVE = {"native_layer_norm", "_fused_rms_norm", "native_group_norm"}
REDUCTIONS = {"mean", "sum", "var", "var_mean", "std", "std_mean", "linalg_vector_norm"} | NATIVE
ACTIVATIONS = {"silu", "sigmoid", "gelu", "tanh", "erf", "relu"}
_LINEAR = {"add", "sub", "rsub", "mul", "neg", "addcmul"}
_ARITHMETIC = {"div", "reciprocal", "pow", "sqrt", "rsqrt"} | _LINEAR
_ROOTS = {"rsqrt", "sqrt", "pow", "std", "std_mean", "linalg_vector_norm"}
_RESHAPES = {"view", "_unsafe_view", "_reshape_alias"}
_KEEP_ORDER = {"_to_copy", "clone", "alias", "detach", "squeeze", "unsqueeze"} | _RESHAPES
_MOVES = {"permute", "transpose", "t", "expand"} | _KEEP_ORDER
_ON_DTYPES = {"promote_types", "result_type", "can_cast"}
_CUTS = {"slice": 1, "select": 1, "unbind": 1, "split": 2, "split_with_sizes": 2}
"""Operators that take part of an axis, and which of their arguments names it."""


class Grammar(NamedTuple):
    """The operators that one kind of code may use.

    `row_sizes` are primes that divide only the sizes of axes that vary from call to call. Without
    them, any size may.
    """

    kind: str
    operators: set[str]
    row_sizes: tuple[int, ...] = ()

    def may_vary(self, size: int) -> bool:
        return not self.row_sizes or any(size % prime == 0 for prime in self.row_sizes)


NORM = Grammar("norm", REDUCTIONS | _ARITHMETIC | ACTIVATIONS | _MOVES | {"clamp_min"})
ACTIVATION = Grammar(
    "activation", _ARITHMETIC | ACTIVATIONS | {"_to_copy", "clone", "alias", "detach"}
)
GATE = Grammar("gate", ACTIVATION.operators | _MOVES | {*_CUTS, "clamp", "clamp_max"})
ARITHMETIC = Grammar("sum", _ARITHMETIC | {"_to_copy", "clone", "alias", "detach"})
ROTATION = Grammar("rotation", _LINEAR | _MOVES | {*_CUTS, "cat", "stack", "repeat", "sum"})

FOREIGN_TENSOR = "it reads a tensor that is neither its input, weight nor bias"
_FUSED_BY_ATEN = {"layer_norm", "rms_norm", "group_norm"}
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


class Refusal(Unsupported):
    """What recognition found that no formula of ours covers."""

    is_norm_like = False

    def __init__(self, finding: object) -> None:
        super().__init__(Reason.UNRECOGNIZED(finding))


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


class Output(NamedTuple):
    """A result of a program. `layout` is `None` if it is contiguous."""

    value: Value
    dtype: torch.dtype
    layout: tuple[int, ...] | None


class Operation(NamedTuple):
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
        nested = [o if isinstance(o, list) else [o] for o in self.operands]
        return [item for items in nested for item in items if isinstance(item, Value)]


@dataclass
class Program:
    """What one call did. `saved` names the inputs whose own memory autograd kept, not a copy."""

    inputs: TensorMetas
    steps: list[Operation] = field(default_factory=list)
    outputs: list[Output] = field(default_factory=list)
    reads_sizes: bool = False
    saved: frozenset[str] = frozenset()
    steps_of_norm_call: int = 0

    @property
    def computing_steps(self) -> list[Operation]:
        return [step for step in self.steps if step.name not in _MOVES]

    @property
    def is_one_operator(self) -> bool:
        """On a GPU. On a CPU, PyTorch spells its RMSNorm out."""
        return len(self.computing_steps) == self.steps_of_norm_call

    def count(self, *names: str) -> int:
        return sum(step.name in names for step in self.steps)

    @property
    def is_norm_like(self) -> bool:
        """Whether it scales by the root of a reduction."""
        names = [step.name for step in self.steps]
        after = names[min([names.index(n) for n in REDUCTIONS if n in names], default=len(names)) :]
        return bool(NATIVE & set(names) or (_ROOTS & set(after) and {"mul", "div"} & set(after)))

    def replay(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        """The same operators on float64 CPU tensors, without any rounding."""
        known = dict(enumerate(inputs[name] for name in self.inputs))
        for step in self.steps:
            args = [_map_values(a, lambda value: known[value.index]) for a in step.args]
            kwargs = {key: a for key, a in step.kwargs.items() if key != "dtype"}
            if step.name == "_to_copy":
                result = args[0].clone()
            elif step.name in _RESHAPES:
                result = args[0].reshape(args[1])
            elif step.name == "native_group_norm":
                result = step.op(args[0].contiguous(), *args[1:])
            else:
                result = step.op(*args, **kwargs)
            known.update(
                {out.index: t for out, t in zip(step.outputs, _listed(result), strict=True)}
            )
        return [known[output.value.index] for output in self.outputs]

    def outline(self) -> list[Any]:
        """What must not change with the row count: all but casts, reshapes and sizes."""
        outline: list[Any] = [(output.value.origin, output.dtype) for output in self.outputs]
        for step in self.steps:
            operands = [_map_values(a, lambda value: value.origin) for a in step.operands]
            if step.name == "native_group_norm":
                del operands[3:6]
            elif step.name in REDUCTIONS:
                operands.append(step.values[0].numel // step.outputs[0].numel)
            if step.name not in _KEEP_ORDER | {"expand"}:
                outline.append((step.op, operands))
        return outline


def _map_values(argument: object, function: Callable[[Value], Any]) -> Any:
    if isinstance(argument, list):
        return [_map_values(item, function) for item in argument]
    return function(argument) if isinstance(argument, Value) else argument


def _listed(result: object) -> Sequence[Any]:
    return result if isinstance(result, (tuple, list)) else (result,)


def record(
    forward: Callable[[dict[str, Tensor]], Any],
    inputs: TensorMetas,
    grammar: Grammar,
    count: int = 1,
) -> Program:
    """Runs `forward` on uninitialised tensors like `inputs`. Raises `Refusal` if it is unfit.

    It must return `count` tensors, of the shapes of the first inputs.
    """
    program, grad_enabled = Program(inputs), torch.is_grad_enabled()
    saved: list[int] = []
    with unobserved(), torch.set_grad_enabled(grad_enabled):
        tensors = {name: v.empty().requires_grad_(v.requires_grad) for name, v in inputs.items()}
        recorder = _Recorder(program, tensors, grammar)
        # Nothing is differentiated here, and a graph that held its tensors would never be freed.
        note = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(_memory(t)), _never)
        try:
            with no_warnings(), note, _Watcher(recorder, grad_enabled), recorder:
                output = forward(dict(tensors))
        except Exception as error:
            if recorder.refusal or isinstance(error, Refusal):
                raise recorder.refuse(str(error)) from None
            # Autograd stops a write to one of our leaves before it becomes an operator.
            if "leaf Variable" in str(error):
                raise Refusal(_WRITES) from None
            raise Unrunnable(f"{type(error).__name__}: {error}") from None
    if recorder.refusal:
        raise recorder.refuse("")
    outputs = output if count > 1 and type(output) is tuple else (output,)
    if len(outputs) != count or not all(type(t) is Tensor for t in outputs):
        expected = "one tensor" if count == 1 else f"{count} tensors"
        raise recorder.refuse(f"it returns a {type(output).__name__}, not {expected}")
    for result, given in zip(outputs, tensors.values(), strict=False):
        if result.shape != given.shape or id(result) not in recorder.values:
            raise Refusal("its output does not have the shape of its input")
        layout = None if result.is_contiguous() else memory_order(result.shape, result.stride())
        program.outputs.append(Output(recorder.values[id(result)], result.dtype, layout))
    program.saved = frozenset(name for name, t in tensors.items() if _memory(t) in saved)
    return program


def _memory(tensor: Tensor) -> int:
    return id(tensor.untyped_storage())


def _never(saved: object) -> Tensor:
    raise NotImplementedError


class _Recorder(TorchDispatchMode):
    def __init__(self, program: Program, tensors: dict[str, Tensor], grammar: Grammar) -> None:
        super().__init__()
        self.program, self.inputs, self.grammar = program, list(tensors.values()), grammar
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

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        if name in _ON_DTYPES:
            return op(*args, **kwargs)
        if name.endswith("_") and _memory(args[0]) in map(_memory, self.inputs):
            raise self.refuse(_WRITES)
        name = name.removesuffix("_")
        if not self._admits(name, args, kwargs):
            refusal = self.refuse(
                f"it uses the operator `{name}`, which is no part of a plain {self.grammar.kind}"
            )
            # Going on past a cheap operator shows whether this is worth reporting as a norm.
            if not (op.is_view or torch.Tag.pointwise in op.tags):
                raise refusal
            result = op(*args, **kwargs)
            for tensor in _listed(result):
                self._add(tensor, frozenset())
            return result
        if name == "_fused_rms_norm" and (len(args) < 4 or args[3] is None):
            args = (*(*args, None)[:3], default_rms_eps(args[0].dtype))
        step = Operation(name, op, tuple(map(self._symbol, args)), {}, [])
        step.kwargs.update({key: self._symbol(value) for key, value in kwargs.items()})

        result = op(*args, **kwargs)
        sources = frozenset().union(*[value.sources for value in step.values])
        for tensor in _listed(result):
            if tensor.dtype not in self._dtypes or tensor.device != self.inputs[0].device:
                raise self.refuse(f"it converts a value to {tensor.dtype} on {tensor.device.type}")
            step.outputs.append(self._add(tensor, sources, step if name in _MOVES else None))
        self.program.steps.append(step)
        return result

    def _admits(self, name: str, args: Any, kwargs: dict[str, Any]) -> bool:
        if name not in self.grammar.operators or kwargs.get("rounding_mode") or "out" in kwargs:
            return False
        if name in _CUTS:
            axis = args[_CUTS[name]] if len(args) > _CUTS[name] else 0
            is_whole = name == "slice" and args[2:] == (0, sys.maxsize)
            return is_whole or not self.grammar.may_vary(args[0].shape[axis])
        if name == "clamp_min":
            lengths = [s.outputs[0] for s in self.program.steps if s.name == "linalg_vector_norm"]
            return self.values.get(id(args[0])) in lengths and not self.program.count(name)
        return True

    def _symbol(self, argument: object) -> Any:
        if isinstance(argument, list):
            return list(map(self._symbol, argument))
        if not isinstance(argument, Tensor):
            return argument
        if id(argument) not in self.values:
            raise self.refuse(FOREIGN_TENSOR)
        return self.values[id(argument)]

    def _add(self, tensor: Tensor, sources: frozenset[str], move: Operation | None = None) -> Value:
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
    """Sees what bypasses the dispatcher: attribute reads, hooks and changes of grad mode."""

    def __init__(self, recorder: _Recorder, grad_enabled: bool) -> None:
        super().__init__()
        self.recorder, self.grad_enabled = recorder, grad_enabled

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            name = getattr(func.__self__, "__name__", "")
        if name in _FORBIDDEN:
            refusal = self.recorder.refuse(f"it {_FORBIDDEN[name]}")
            if name not in ("detach", "data"):
                raise refusal
        if torch.is_grad_enabled() != self.grad_enabled:
            self.recorder.refuse("it computes under no_grad or has a hand-written backward")
        program = self.recorder.program
        before = len(program.computing_steps) if name in _FUSED_BY_ATEN else 0
        result = func(*args, **(kwargs or {}))
        if name in _FUSED_BY_ATEN:
            program.steps_of_norm_call = len(program.computing_steps) - before
        if name in _SIZE_READS or name == "__getitem__":
            value = self.recorder.values.get(id(args[0] if args else None))
            if self.recorder.grammar.row_sizes or not value or value.sources & {"x", "gate"}:
                return self._sized(name, args, result)
        return result

    def _sized(self, name: str, args: Any, result: object) -> Any:
        """Notes whether the code can tell how many rows there are."""
        program, grammar = self.recorder.program, self.recorder.grammar

        def note(sizes: Iterable[int]) -> None:
            program.reads_sizes |= any(map(grammar.may_vary, sizes))

        if name == "__getitem__":
            # A slice that reaches past the end of a short axis never becomes an operator.
            note(_sliced_sizes(args[0].shape, args[1]))
        elif grammar.row_sizes and type(result) is torch.Size:
            return _Shape(result, note)
        else:
            note([result] if name == "size" and type(result) is int else args[0].shape or [0])
        return result


def _sliced_sizes(shape: Sequence[int], index: object) -> list[int]:
    items = [item for item in (index if type(index) is tuple else (index,)) if item is not None]
    ellipsis = next((i for i, item in enumerate(items) if item is Ellipsis), len(items))
    pairs = [
        *zip(items[:ellipsis], shape, strict=False),
        *zip(items[:ellipsis:-1], shape[::-1], strict=False),
    ]
    return [size for item, size in pairs if type(item) is not slice or item != slice(None)]


class _Shape(tuple[int, ...]):
    """A shape that records which of its sizes are read."""

    note: Callable[[Iterable[int]], None]

    def __new__(cls, sizes: Iterable[int], note: Callable[[Iterable[int]], None]) -> _Shape:
        shape = super().__new__(cls, sizes)
        shape.note = note
        return shape

    def __getitem__(self, index: Any) -> Any:
        sizes = super().__getitem__(index)
        self.note(_listed(sizes))
        return sizes


def _reads_all(name: str) -> Callable[..., Any]:
    return lambda shape, *others: getattr(torch.Size(shape[:]), name)(*others)


for _name in (
    "iter",
    "eq",
    "ne",
    "lt",
    "le",
    "gt",
    "ge",
    "hash",
    "contains",
    "add",
    "radd",
    "repr",
):
    setattr(_Shape, f"__{_name}__", _reads_all(f"__{_name}__"))
