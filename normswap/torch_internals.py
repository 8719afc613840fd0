"""Every private PyTorch name that normswap uses, each with a public or harmless fallback."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as module_globals
from torch.torch_version import TorchVersion
from torch.utils import _python_dispatch

MISSING: list[str] = []
"""The private names that this PyTorch lacks. A test requires that there are none."""
VITAL: list[str] = []
"""The missing names without which a mode or a hook could go unnoticed. No kernel runs then."""


def _find(path: str, fallback: object, is_vital: bool = False) -> Any:
    try:
        return attrgetter(path)(torch)
    except AttributeError:
        MISSING.append(path)
        VITAL.extend([path] if is_vital else [])
        return fallback


def _empty_strided_cuda(shape: Any, strides: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cuda")


# Inductor's allocator skips argument parsing and the dispatcher. It uses the current device.
empty_strided_cuda = _find("_C._dynamo.guards._empty_strided_cuda", _empty_strided_cuda)
# CPU builds lack these two, so their absence is not recorded.
current_device = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_stream = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda i: torch.cuda.current_stream(i).cuda_stream
)
linear_operator = _find("_C._nn.linear", None)
lazy_clone = _find("_lazy_clone", lambda tensor: None)
is_copy_on_write = _find("_C._is_cow_tensor", lambda tensor: False)
tensor_guards = _find("_C._dynamo.guards.TensorGuards", None)
any_autocast = _find("_C._is_any_autocast_enabled", lambda: True)
assert_async = _find("_assert_async", lambda ok, message: torch._check(bool(ok), lambda: message))
dispatch_mode_count = _find("_C._len_torch_dispatch_stack", lambda: 0, is_vital=True)
function_mode_count = _find("_C._len_torch_function_stack", lambda: 0, is_vital=True)
function_modes = _find("overrides._get_current_function_mode_stack", list, is_vital=True)
saved_tensor_hooks = _find(
    "_C._autograd._top_saved_tensors_default_hooks", lambda _: None, is_vital=True
)
_why_hooks_are_disabled = _find(
    "_C._autograd._saved_tensors_hooks_get_disabled_error_message", lambda: None
)
dispatch_modes = _find(
    "utils._python_dispatch._get_current_dispatch_mode_stack", list, is_vital=True
)
functorch_active = _find("_C._are_functorch_transforms_active", lambda: False, is_vital=True)
# If the level cannot be read, forward-mode AD may be on, so the original code has to run.
dual_level = functools.partial(
    getattr, forward_ad, "_current_level", _find("autograd.forward_ad._current_level", 0)
)
jit_tracing = _find("_C._is_tracing", torch.jit.is_tracing)
without_modes = _find(
    "utils._python_dispatch._disable_current_modes", contextlib.nullcontext, is_vital=True
)
TorchDispatchMode = _python_dispatch.TorchDispatchMode

_COMPILES_IN_PLACE = _find("nn.Module._compiled_call_impl", False) is not False
_HAS_CALL_IMPL = _find("nn.Module._call_impl", None) is not None
CALL = "_call_impl" if _HAS_CALL_IMPL else "__call__"
"""The method of a module that runs its hooks, and looks up its `forward`."""


def _pytorchs_own(name: str) -> object:
    """This method of `nn.Module`, or `None` if it has been replaced already."""
    method = getattr(nn.Module, name)
    return method if getattr(method, "__globals__", None) is vars(module_globals) else None


# `__call__` is `_wrapped_call_impl`, which nothing looks up by that name.
_OWN_CALL, _OWN_CALL_IMPL = _pytorchs_own("__call__"), _pytorchs_own(CALL)

HOOK_KEY: Any = "normswap"

PARAMETERS = "_parameters"
parameters_of = attrgetter(PARAMETERS)
buffers_of = attrgetter("_buffers")
CHILDREN = "_modules"
children_of = attrgetter(CHILDREN)
pre_hooks_of = attrgetter("_forward_pre_hooks")
hooks_of = attrgetter("_forward_hooks")
tensor_hooks_of = attrgetter("_backward_hooks")
version_of = attrgetter("_version")
set_grad_enabled = _find("_C._set_grad_enabled", torch.set_grad_enabled)
saved_tensor_handles = attrgetter("_raw_saved_tensors")
always_called_hooks_of = attrgetter("_forward_hooks_always_called")
dict_version = _find("_C._dynamo.guards.dict_version", lambda table: 0)
backward_keeps_graph = _find("_C._autograd._get_current_graph_task_keep_graph", lambda: True)
is_plain_backward = _find("autograd._is_checkpoint_valid", lambda: True)
"""Whether the running backward is for all leaves, as a reentrant checkpoint demands."""
_graph_task = _find("_C._current_graph_task_id", lambda: -1)
sdpa_priority = _find("_C._get_sdp_priority_order", tuple)
set_sdpa_priority = _find("_C._set_sdp_priority_order", lambda order: None)
without_subclasses = _find("_C.DisableTorchFunctionSubclass", contextlib.nullcontext)
flash_attention = _find("ops.aten._flash_attention_forward.default", None)
"""Unlike the public `varlen_attn`, it takes dropout, and grouped heads on every release."""
run_after_backward = _find("autograd.Variable._execution_engine.queue_callback", lambda f: f())

_OPERATOR_HOMES = [
    _find(f"_C.{name}", None) for name in ("_VariableFunctions", "_nn", "_linalg", "_special")
]
_SELECTIVE_CHECKPOINT = {
    ("torch.utils.checkpoint", "_CachingTorchDispatchMode"),
    ("torch.utils.checkpoint", "_CachedTorchDispatchMode"),
}
_HARMLESS_MODES = _SELECTIVE_CHECKPOINT | {
    ("torch.utils._device", "DeviceContext"),
    ("torch.utils.flop_counter", "_FlopCounterMode"),
}
_MATMULS = {"MmBackward0": "self", "AddmmBackward0": "mat1"}


def is_harmless_mode(mode: object) -> bool:
    """Whether a mode is one of those that leave operators alone and need not see them all."""
    return (type(mode).__module__, type(mode).__name__) in _HARMLESS_MODES


def is_selective_checkpoint(mode: object) -> bool:
    return (type(mode).__module__, type(mode).__name__) in _SELECTIVE_CHECKPOINT


def autocast_cast(weight: Tensor) -> Tensor:
    """This matrix from autocast's weight cache, so that all its matmuls share one cast."""
    with unobserved():
        probe = weight.new_empty((0, len(weight)), requires_grad=True)
        return torch.mm(probe, weight).grad_fn._saved_mat2  # type: ignore[union-attr]


def is_operator(function: object) -> bool:
    """Whether this is one of the functions in C++ that only dispatch an operator."""
    name = getattr(function, "__name__", "")
    return any(getattr(home, name, None) is function for home in _OPERATOR_HOMES)


def is_compiled_function(function: object) -> bool:
    """Whether `torch.compile` returned it."""
    return getattr(function, "__globals__", {}).get("__name__", "").startswith("torch._dynamo.")


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without PyTorch's Python wrappers, which serve `torch.func` and `vjp`."""
    if node := node_class(function):
        node.apply = function.backward
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def node_class(function: type[torch.autograd.Function]) -> Any:
    return getattr(function, "_backward_cls", None)


def is_gradient_collector(hook: Callable[..., object]) -> bool:
    """Whether a pre-hook is that of a split backward which adds up a node's gradients."""
    is_pipelining = getattr(hook, "__module__", "") == "torch.distributed.pipelining._backward"
    return is_pipelining and TorchVersion(torch.__version__) < "2.13.0a0"


class Checkpoint(NamedTuple):
    """One run of a non-reentrant checkpoint. Both runs have the same `frame`."""

    frame: Any
    is_recomputing: bool


def checkpoint_of(pack: Any) -> Checkpoint | None:
    """The checkpoint that a pack hook belongs to. `sees_checkpoints` tests that this works."""
    if getattr(pack, "__module__", "") != "torch.utils.checkpoint":
        return None
    cells = _cells_of(getattr(pack, "__wrapped__", pack))
    if "target_frame_ref" in cells:
        return Checkpoint(cells["target_frame_ref"].cell_contents(), True)
    return Checkpoint(cells["frame"].cell_contents, False) if "frame" in cells else None


def checkpointed_function() -> object:
    """What the innermost checkpoint is running for the first time, if it has no other option."""
    hooks = saved_tensor_hooks(True)
    found = checkpoint_of(hooks[0]) if hooks else None
    if not found or found.is_recomputing:
        return None
    cells = _cells_of(found.frame.recompute_fn)
    is_plain = "preserve_rng_state" in cells and cells["preserve_rng_state"].cell_contents
    context = cells["recompute_context"].cell_contents if "recompute_context" in cells else None
    is_plain = is_plain and type(context) is contextlib.nullcontext
    return cells["fn"].cell_contents if is_plain and "fn" in cells else None


@contextlib.contextmanager
def outside_checkpoint() -> Iterator[None]:
    """The innermost checkpoint does not learn of what is saved meanwhile."""
    hooks = saved_tensor_hooks(True)
    torch._C._autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        torch._C._autograd._push_saved_tensors_default_hooks(*hooks)


def _cells_of(function: Any) -> dict[str, Any]:
    names = getattr(getattr(function, "__code__", None), "co_freevars", ())
    return dict(zip(names, getattr(function, "__closure__", None) or (), strict=True))


@functools.cache
def sees_checkpoints() -> bool:
    """Whether `checkpoint_of` recognises both runs of a real checkpoint as one."""
    seen: list[Any] = []

    def note(x: Tensor) -> Tensor:
        hooks = saved_tensor_hooks(True)
        seen.append(hooks and checkpoint_of(hooks[0]))
        return x.exp()

    with unobserved(), torch.enable_grad():
        x = torch.zeros((), device="cpu", requires_grad=True)
        y = torch.utils.checkpoint.checkpoint(
            note, x, use_reentrant=False, preserve_rng_state=False
        )
        torch.autograd.grad(y, x)
    return bool(seen[0]) and seen == [(seen[0].frame, False), (seen[0].frame, True)]


def saved_inputs(node: Any) -> Iterator[tuple[Tensor, Any]]:
    """What a linear layer's matmul saved of its input, and the handle that can hook it."""
    if node is not None and node.name() not in _MATMULS and node.next_functions:
        node = node.next_functions[0][0]
    if node is not None and (name := _MATMULS.get(node.name())):
        if (tensor := getattr(node, f"_saved_{name}")) is not None:
            yield tensor, getattr(node, f"_raw_saved_{name}")


@contextlib.contextmanager
def _allowing_saved_tensor_hooks() -> Iterator[None]:
    """Suspends this thread's `disable_saved_tensors_hooks`."""
    with contextlib.ExitStack() as stack:
        if (message := _why_hooks_are_disabled()) is not None:
            torch._C._autograd._saved_tensors_hooks_enable()
            stack.callback(torch._C._autograd._saved_tensors_hooks_disable, message)
        yield


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hides what runs inside from the caller's dispatch modes and saved-tensor hooks."""
    with (
        without_modes(),
        torch.inference_mode(False),
        _allowing_saved_tensor_hooks(),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
    ):
        yield


def has_hooks(module: nn.Module, own_hooks: int = 0) -> bool:
    """Whether calling `module` does more than run its `forward`."""
    return bool(
        module._forward_pre_hooks
        or (module._forward_hooks and len(module._forward_hooks) > own_hooks)
        or module._backward_hooks
        or module._backward_pre_hooks
        or (_COMPILES_IN_PLACE and module._compiled_call_impl)
        or has_global_hooks()
        or type(module).__call__ is not nn.Module.__call__
    )


def has_foreign_hooks(module: nn.Module) -> bool:
    """`has_hooks`, apart from the one that normswap keeps under `HOOK_KEY`."""
    return has_hooks(module, HOOK_KEY in module._forward_hooks)


def is_called_plainly(*modules: nn.Module) -> bool:
    """Whether a call of each runs its class's `forward`, and no hook but normswap's."""
    for module in modules:
        # An attribute of a class with a `__getattr__` takes twice as long to read.
        own, cls = module.__dict__, type(module)
        if "forward" in own or own["_backward_hooks"] or own["_backward_pre_hooks"]:
            return False
        may_have_hooks = own["_forward_pre_hooks"] or own["_forward_hooks"]
        if may_have_hooks or "_compiled_call_impl" in own or cls.__call__ is not nn.Module.__call__:
            if has_foreign_hooks(module):
                return False
    return not has_global_hooks()


def weight_and_bias(linear: Any) -> tuple[Any, Any]:
    """Without `Module.__getattr__`, unless a library has turned them into plain attributes."""
    stored = linear._parameters
    if "weight" in stored and "bias" in stored and linear.__dict__.keys().isdisjoint(stored):
        return stored["weight"], stored["bias"]
    return linear.weight, linear.bias


_CALL_HOOKS = {"_forward_pre_hooks", "_forward_hooks", "_backward_hooks", "_backward_pre_hooks"}
_BOOKKEEPING = {name for name in vars(nn.Module()) if "_hook" in name} - _CALL_HOOKS
_BOOKKEEPING.add("_non_persistent_buffers_set")


def hook_tables(module: nn.Module) -> list[object]:
    return [table for name, table in vars(module).items() if name[0] == "_" and "_hooks" in name]


def idle_tables(module: nn.Module) -> list[object]:
    """Those that only `state_dict` reads, or only a hook that is called."""
    is_container = type(module) in (nn.ModuleDict, nn.ModuleList, nn.ParameterDict)
    names = _BOOKKEEPING | _CALL_HOOKS if is_container else _BOOKKEEPING
    return list(map(vars(module).get, names))


def is_compiled(module: nn.Module) -> bool:
    """By `module.compile()`, or by replacing its `forward`."""
    own = vars(module)
    return own.get("_compiled_call_impl") is not None or is_compiled_function(own.get("forward"))


def without_checkpoint_wrapper(module: nn.Module) -> nn.Module:
    """What `checkpoint_wrapper` was given, or `module` itself."""
    return module._modules.get("_checkpoint_wrapped_module") or module


def is_opaque_wrapper(module: nn.Module) -> bool:
    """Whether it scripts, compiles or shards the module that it holds, as FSDP 1 does."""
    home = type(module).__module__
    return home.startswith(("torch._dynamo.", "torch.jit.", "torch.distributed.fsdp.fully_sharded"))


def has_gradient_hooks(weight: Any) -> bool:
    return weight is not None and bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)


def local_shard(tensor: Tensor) -> Tensor:
    """A DTensor's, or the tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def with_batch_last(gradient: Tensor) -> Tensor:
    """Under `is_grads_batched`, a plain tensor that has the hidden axis as its last."""
    if torch._C._functorch.is_legacy_batchedtensor(gradient):
        return torch._remove_batch_dim(gradient, 1, 1, gradient.ndim)
    return gradient


def is_end_of_recomputation(error: Exception) -> bool:
    """A checkpoint stops recomputing by raising, once it has all that it needs."""
    return type(error).__name__ == "_StopRecomputationError"


def foreign_hooks(module: nn.Module) -> list[object]:
    """The module's own hooks, but for normswap's, and its compiled call if it has one."""
    tables: list[Any] = [module._forward_pre_hooks, module._forward_hooks]
    tables += [module._backward_hooks, module._backward_pre_hooks]
    hooks = [hook for table in tables for key, hook in table.items() if key != HOOK_KEY]
    return hooks + [call] if (call := vars(module).get("_compiled_call_impl")) else hooks


def has_global_hooks() -> bool:
    """Whether other code sees the call of every module, as a hook or in place of PyTorch's."""
    return bool(
        module_globals._global_forward_pre_hooks
        or module_globals._global_forward_hooks
        or module_globals._global_backward_hooks
        or module_globals._global_backward_pre_hooks
        or is_call_replaced()
    )


def is_call_replaced() -> bool:
    return nn.Module.__call__ is not _OWN_CALL or getattr(nn.Module, CALL) is not _OWN_CALL_IMPL


def is_replica(module: nn.Module) -> bool:
    """Whether `DataParallel` made it. It then shares its hooks with the original."""
    return "_is_replica" in vars(module)


def is_in_backward() -> bool:
    return _graph_task() != -1


def sets_to_itself(operator: object, args: Any) -> bool:
    """A parametrisation does so to its weight, and PEFT registers one in each call of a router."""
    return operator is torch.ops.aten.set_.source_Tensor and args[0].is_set_to(args[1])


@functools.cache
def is_conversion(operator: object) -> bool:
    """Whether this is the ATen operator behind `Tensor.to` and autocast."""
    return str(operator) == "aten._to_copy.default"


@functools.cache
def tags_of(operator: Any) -> frozenset[str]:
    """Comparing the tags themselves takes a microsecond for each."""
    return frozenset(tag.name for tag in operator.tags)


@functools.cache
def argument_names(operator: Any) -> tuple[str, ...]:
    return tuple(argument.name for argument in operator._schema.arguments)


@functools.cache
def _written_arguments(operator: Any) -> list[str]:
    arguments = operator._schema.arguments
    return [each.name for each in arguments if each.alias_info and each.alias_info.is_write]


def written_tensors(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an ATen operator writes to. BatchNorm's do not declare the statistics."""
    if not (_written_arguments(operator) or "training" in argument_names(operator)):
        return []
    given = dict(zip(argument_names(operator), args, strict=False)) | kwargs
    statistics = ["running_mean"] if given.get("training") else []
    return [given.get(name) for name in (*_written_arguments(operator), *statistics)]


def unowned_view(tensor: Tensor) -> Tensor:
    """A tensor on the same memory, which does not keep it allocated."""
    memory = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), tensor.device, memory.nbytes()
    )
    view = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())  # type: ignore[call-overload]


@contextlib.contextmanager
def allocating_in(device: int, pool: Any) -> Iterator[None]:
    """This thread allocates in a private pool. Unlike with `use_mem_pool`, that stays open."""
    torch._C._cuda_beginAllocateCurrentThreadToPool(device, pool)
    try:
        yield
    finally:
        torch._C._cuda_endAllocateToPool(device, pool)


def caches_parametrizations() -> bool:
    return bool(torch.nn.utils.parametrize._cache_enabled)


def abandon_capture(device: int, pool: object) -> None:
    """Takes the allocator out of a capture that CUDA has given up. PyTorch may leave it there."""
    with contextlib.suppress(AttributeError, RuntimeError):
        torch._C._cuda_endAllocateToPool(device, pool)  # type: ignore[arg-type]
        torch._C._cuda_releasePool(device, pool)  # type: ignore[arg-type]


def inspects_hooks(forward: Any) -> bool:
    """Whether it looks for hooks, as `nn.TransformerEncoderLayer` does before its fast path."""
    codes = [getattr(inspect.unwrap(forward), "__code__", None)]
    codes += [c for c in getattr(codes[0], "co_consts", ()) if inspect.iscode(c)]
    return any(code and "_forward_pre_hooks" in (*code.co_names, *code.co_consts) for code in codes)


def stored_as(module: nn.Module, name: str) -> str:
    """How to spell `module.name` without `Module.__getattr__`, which takes a microsecond."""
    for table in ("_parameters", "_buffers", "_modules"):
        if name in vars(module).get(table, ()) and name not in vars(module):
            return f".{table}[{name!r}]"
    return f".{name}"


DYNAMO_SUPER_MODULE = "torch._dynamo.variables.misc"
"""The module in which Dynamo resolves `super()`."""


def compiler_allows_side_effects() -> bool:
    """Whether the code being compiled may set an attribute: not in an export or a checkpoint."""
    try:
        from torch._dynamo.symbolic_convert import InstructionTranslator

        output = InstructionTranslator.current_tx().output
        return output.current_tracer.parent is None and not output.export
    except (AttributeError, ImportError):
        return False


# What `torch.compiler.assume_constant_result` does, without the second that importing Dynamo takes.
compiler_allows_side_effects._dynamo_marked_constant = True  # type: ignore[attr-defined]
