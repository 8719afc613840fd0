"""Reading PEFT's LoRA layers."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

from torch import Tensor, nn

from normswap.integrations.peft import sole_adapter
from normswap.lora.reasons import LoraReason
from normswap.reasons import Fallback
from normswap.recognize.guard import ROOT
from normswap.recognize.modules import original_class
from normswap.torch_internals import CHILDREN, children_of, stored_as, weight_and_bias

_TABLES = {"a": "lora_A", "b": "lora_B", "dropout": "lora_dropout"}


def is_lora_layer(module: nn.Module) -> bool:
    lora = sys.modules.get("peft.tuners.lora.layer")
    return lora is not None and isinstance(module, lora.LoraLayer)


def is_adaptable(module: object) -> bool:
    """Whether PEFT could put a linear LoRA layer around it."""
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", nn.Linear)
    return isinstance(module, nn.Linear | conv1d)


def linear_adapter(layer: nn.Module) -> str | None:
    """The name of an adapter that is made of linear layers, if the layer has one."""
    downs = children_of(children_of(layer)["lora_A"])
    return next((name for name, a in downs.items() if isinstance(a, nn.Linear)), None)


class Adapter(NamedTuple):
    """The operands of `base(x) + dropout(x, p) @ a.T @ b.T * scale`, as they are now.

    Attributes:
        parts: the modules of `a`, of `b` and of the dropout.
    """

    name: str
    base: nn.Module
    a: Tensor
    b: Tensor
    scale: float
    p: float
    parts: tuple[nn.Module, nn.Module, nn.Module]
    is_disabled: bool


def active_adapter(layer: Any) -> Adapter | Fallback:
    """The one plain adapter of a layer, or why there is none."""
    try:
        if isinstance(found := sole_adapter(layer), Fallback):
            return found
        name, a, b, scale = found
        if name in layer.lora_variant:
            return LoraReason.LORA_VARIANT(type(layer.lora_variant[name]).__name__)
        children, is_disabled = children_of(layer), layer.disable_adapters
        base, dropout = children["base_layer"], children_of(children["lora_dropout"])[name]
        (down, down_bias), (up, up_bias) = weight_and_bias(a), weight_and_bias(b)
    except (AttributeError, KeyError) as error:
        return LoraReason.OTHER_ATTRIBUTES(error)
    if down_bias is not None or up_bias is not None:
        return LoraReason.ADAPTER_BIAS
    p = 0.0
    if type(dropout) is nn.Dropout and not dropout.inplace and 0 <= dropout.p < 1:
        p = dropout.p if dropout.training else 0.0
    elif type(dropout) is not nn.Identity:
        return LoraReason.LORA_DROPOUT
    return Adapter(name, base, down, up, scale, p, (a, b, dropout), is_disabled)


class StandIn:
    """A proxy for a module: calls go to `run`, and attribute reads to `module()`."""

    def __init__(self, run: Callable[..., Any], module: Callable[[], Any], **own: object) -> None:
        vars(self).update(own, _run=run, _module=module)

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return self._run(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module(), name)


class _Table:
    """A setting by adapter, of which the code may only look up the active one's."""

    def __init__(self, name: str, refuse: Callable[[str], NoReturn], entry: object = None) -> None:
        self._name, self._on_refusal = name, refuse
        self._entries = {} if entry is None else {name: entry}

    def _refuse(self, *_: object) -> NoReturn:
        self._on_refusal("its forward looks at other adapters than the active one")

    def _for(self, key: str) -> dict[str, object]:
        return self._entries if key == self._name else self._refuse()

    def __contains__(self, key: str) -> bool:
        return key in self._for(key)

    def __getitem__(self, key: str) -> object:
        return self._for(key)[key]

    def get(self, key: str, default: object = None) -> object:
        return self._for(key).get(key, default)

    def keys(self) -> _Table:
        return self

    __getattr__ = __iter__ = __len__ = __eq__ = _refuse


def sandbox_values(
    layer: nn.Module,
    name: str,
    scale: object,
    is_disabled: bool,
    stand_ins: Mapping[str, Callable[[nn.Module, str], StandIn]],
    refuse: Callable[[str], NoReturn],
) -> dict[str, object]:
    """What `active_adapter` reads, by its expression, with a stand-in for each part."""
    state: dict[str, object] = {"active_adapters": [name], "merged": False}
    state |= {"scaling": _Table(name, refuse, scale), "lora_variant": _Table(name, refuse)}
    state |= {"disable_adapters": is_disabled}
    values = {f"{ROOT}.{attribute}": value for attribute, value in state.items()}
    source = ROOT + stored_as(layer, "base_layer")
    values[source] = stand_ins["base"](children_of(layer)["base_layer"], source)
    for part, attribute in _TABLES.items():
        source, table = ROOT + stored_as(layer, attribute), children_of(layer)[attribute]
        values[source] = _Table(name, refuse, stand_ins[part](table[name], f"{source}[{name!r}]"))
    return values


def finish(layer: nn.Module, x: Tensor, base_result: object) -> Tensor:
    """Runs PEFT's own `forward`, whose base layer has been called already."""
    children, clone = children_of(layer), object.__new__(original_class(layer))
    base = StandIn(lambda x: base_result, lambda: children["base_layer"])
    vars(clone).update(vars(layer) | {CHILDREN: children | {"base_layer": base}})
    return type(clone).forward(clone, x)
