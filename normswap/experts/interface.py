"""transformers' mixtures of experts, whose `forward` hands the work to one of several back ends."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normswap.experts.audit import Audit, Tensors
from normswap.experts.reasons import ExpertsReason
from normswap.reasons import Fallback, Outcome
from normswap.recognize import formulas
from normswap.recognize.sandbox import Sandbox
from normswap.recognize.trust import home_of
from normswap.torch_internals import stored_as

_HOME = "transformers.integrations.moe"
_GROUPED, _AUTO = "grouped_mm_experts_forward", "auto_experts_forward"
_INTERFACE, _PICKER = "experts_interface", "get_best_experts_implementation"
_POST_NORM = "_apply_post_expert_norm"
_SETTINGS = attrgetter("config", "num_experts", "has_gate", "has_bias", "is_transposed")
ARGUMENTS = ("hidden_states", "top_k_index", "top_k_weights")

Matmul = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Takes sorted rows, the experts' weights, and where each expert's rows end."""


def _class_of(module: object) -> Any:
    return getattr(type(module), "_normswap_base", type(module))


def _interface_of(forward: Any) -> Any:
    """The table of back ends, if this is transformers' dispatching `forward`."""
    if home_of(forward) != _HOME or _INTERFACE not in (names := forward.__code__.co_freevars):
        return None
    return forward.__closure__[names.index(_INTERFACE)].cell_contents


def uses_interface(module: object) -> bool:
    """The decorator also replaces `__init__`, which shows even if `forward` was replaced again."""
    members: Any = next((vars(c) for c in _class_of(module).__mro__ if "forward" in vars(c)), {})
    return _HOME in (home_of(members.get("forward")), home_of(members.get("__init__")))


def why_lacking(module: Any) -> Outcome:
    """Other versions of transformers have other attributes."""
    try:
        _SETTINGS(module), getattr(module, gate_name(module)), post_norm_of(module)
    except AttributeError as error:
        return ExpertsReason.LACKS(error.name or error)
    return None


def backend_of(module: Any) -> Callable[..., Tensor] | Fallback:
    """The back end's function, or why no call of this module can be fused."""
    if (interface := _interface_of(_class_of(module).forward)) is None:
        return ExpertsReason.NOT_OWN("forward", "transformers")
    if reason := why_lacking(module):
        return reason
    function = interface.get(name := getattr(module.config, "_experts_implementation", None))
    if home_of(function) != _HOME or function.__code__.co_name not in (_GROUPED, _AUTO):
        return ExpertsReason.EXPERTS_BACKEND(name or "eager")
    is_parallel = getattr(module, "_is_expert_parallel", False)
    return ExpertsReason.EXPERT_PARALLEL if is_parallel else function


def why_not(module: Any) -> Outcome:
    return found if isinstance(found := backend_of(module), Fallback) else None


def why_not_grouped(
    module: Any, backend: Any, x: Tensor, choices: Tensor, has_adapters: bool
) -> Outcome:
    """`auto` picks for each call. Merging adapters costs more than either of its back ends."""
    if backend.__code__.co_name == _GROUPED:
        return None
    if has_adapters and not (x.is_cuda and torch.cuda.is_current_stream_capturing()):
        return None
    picked = getattr(sys.modules[_HOME], _PICKER)(module, x, choices)
    return None if picked == "grouped_mm" else ExpertsReason.EXPERTS_PICKED(picked)


def grouped_matmul() -> Matmul:
    """PyTorch's grouped matmul, or transformers' loop on a card that lacks it."""
    return sys.modules[_HOME]._grouped_mm


def is_matmul_a_loop(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether a grouped matmul waits for the device, and then launches a matmul for each expert.

    PyTorch has a single kernel only for bf16, on Hopper and on Blackwell's data centre cards.
    """
    if dtype is not torch.bfloat16 or device.type != "cuda" or torch.version.hip:
        return True
    return torch.cuda.get_device_capability(device)[0] not in (9, 10)


class Projection(NamedTuple):
    """`weight` is viewed as `(experts, inputs, outputs)`; `is_transposed` if it is stored so."""

    name: str
    weight: Tensor
    bias: Tensor | None
    experts: int
    is_transposed: bool


def parameter_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def projections(module: Any) -> list[Projection]:
    found = []
    for name in parameter_names(module):
        weight, is_transposed = getattr(module, name), module.is_transposed
        weight = weight if is_transposed or weight.ndim < 2 else weight.mT
        bias = getattr(module, f"{name}_bias") if module.has_bias else None
        found.append(Projection(name, weight, bias, module.num_experts, is_transposed))
    return found


def gate_name(module: Any) -> str:
    return "_apply_gate" if module.has_gate else "act_fn"


def apply_gate(module: Any, rows: Tensor) -> Tensor:
    return getattr(module, gate_name(module))(rows)


def post_norm_of(module: Any) -> Callable[[Tensor, Tensor], Tensor] | None:
    """The norm after the second matmul. It takes the rows and each row's expert."""
    has_one = getattr(module, "has_post_expert_norm", False)
    return getattr(module, _POST_NORM) if has_one else None


def set_backend(module: Any, name: str) -> None:
    """For a copy that has a config of its own."""
    module.config._experts_implementation = name


def _shapes(module: Any, count: int, width: int, inner: int) -> dict[str, tuple[int, ...]]:
    """The parameters of `count` experts, from `width` to `inner` features and back."""
    shapes: dict[str, tuple[int, ...]] = {}
    sizes = [(width, inner * (1 + module.has_gate)), (inner, width)]
    for name, size in zip(parameter_names(module), sizes, strict=True):
        shapes[name] = (count, *(size if module.is_transposed else size[::-1]))
        if module.has_bias:
            shapes[f"{name}_bias"] = (count, size[1])
    return shapes


def resize(module: Any, count: int, width: int, inner: int) -> None:
    """Gives a copy of the module empty parameters of these sizes."""
    module.num_experts = count
    for name, shape in _shapes(module, count, width, inner).items():
        setattr(module, name, nn.Parameter(torch.empty(shape)))


def why_unverified(module: Any, backend: Any) -> Outcome:
    """Why transformers' code for this module is not known to compute what a fused call does."""
    root = module, backend
    return formulas.find(_audits, root, lambda: _BackendAudit(*root)).outcome


class _BackendAudit(Audit):
    """Runs transformers' code on a proxy of the module, which guards each setting that is read."""

    library, delegated = "transformers", (_PICKER,)
    # The grouped matmul has no float64. These samples are too small for oneDNN, which may round.
    dtype = torch.float32

    def examine(self, module: Any, backend: Any) -> None:  # type: ignore[override]
        guard, cls, home = self.guard, _class_of(module), sys.modules[_HOME]
        guard.require(f"{guard.name(_class_of)}(m[0]) is {guard.name(cls)}")
        guard.require(f"m[1] is {guard.name(backend)}")
        self.follow(cls, "forward")
        self.follow(table := _interface_of(cls.forward), "get_interface", type(table))
        self.require_own(backend.__name__, backend)
        is_auto = backend.__code__.co_name == _AUTO
        for name in ("_grouped_mm", _GROUPED, _PICKER) if is_auto else ("_grouped_mm",):
            self.follow(home, name)
        choices = torch.tensor([[2, 0], [0, 1], [1, 2], [3, 0], [2, 1]])
        # A fused call runs the module's own gate and norm, so any function can stand in for them.
        own = {"num_experts": 4, "_apply_gate": lambda rows: torch.mul(*rows.chunk(2, -1))}
        own |= {"act_fn": torch.square, _POST_NORM: lambda rows, e: rows.abs() * (e[:, None] + 1)}

        def run(function: Callable[..., Tensor], tensors: Tensors) -> Tensor:
            given = {"m[0]" + stored_as(module, name): v for name, v in (own | {**tensors}).items()}
            arguments = tensors["x"], choices, tensors["weights"]
            return Sandbox(module, guard, given).run(
                lambda box: function(box.admit(module, "m[0]"), *arguments)
            )

        settings = Sandbox(module, guard, {}).admit(module, "m[0]")
        shapes = {"x": (5, 8), "weights": (5, 2)} | _shapes(settings, 4, 8, 12)
        as_we_call_it = partial(_formula, matmul=grouped_matmul())
        grouped = getattr(home, _GROUPED) if is_auto else backend
        for function in (cls.forward, grouped, as_we_call_it):
            self.compare(partial(run, function), partial(run, _formula), shapes)


_audits: list[_BackendAudit] = []


def _formula(
    module: Any, x: Tensor, choices: Tensor, weights: Tensor, matmul: Matmul | None = None
) -> Tensor:
    """What a fused call computes."""
    experts, order = choices.flatten().sort()
    ends = experts.bincount().cumsum(0).int()

    def project(rows: Tensor, p: Projection) -> Tensor:
        y = matmul(rows, p.weight, ends) if matmul else (rows[..., None] * p.weight[experts]).sum(1)
        return y if p.bias is None else y + p.bias[experts]

    (up, down), tokens = projections(module), order // choices.shape[1]
    rows = project(apply_gate(module, project(x[tokens], up)), down)
    if post_norm := post_norm_of(module):
        rows = post_norm(rows, experts)
    return torch.zeros_like(x).index_add(0, tokens, rows * weights.flatten()[order, None])
