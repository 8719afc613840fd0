"""Spares Hugging Face's `Trainer` three traversals of the model, which LoRA makes long.

It calls `train()` and `num_parameters()` for each micro-batch, and `parameters()` to clip. A flat
check that the model is unchanged takes a fraction of the time. A module's method is shadowed only
while the Trainer's own code calls it, so forwards, callbacks and checkpoints see no shadow.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, repeat
from operator import attrgetter, contains, itemgetter, methodcaller
from typing import Any

from torch import Tensor, nn

from normswap import epoch
from normswap.torch_internals import CHILDREN, PARAMETERS

_TRAINER = "transformers.trainer"
_TRAINING_STEP = (_TRAINER, "training_step")
_METHODS = ("floating_point_ops", "_clip_grad_norm", "_prepare_context_parallel_inputs")
_SETTERS = ("train", "__setattr__")
_SMALLEST_SUBTREE = 8
_traversal_of = attrgetter("named_modules", "named_children", "children")


class _Tree:
    """A model's modules."""

    def __init__(self, root: nn.Module) -> None:
        self.modules = list(root.modules())
        self.attributes = list(map(vars, self.modules))
        self.classes = set(map(type, self.modules))
        self.is_plain = set(map(_traversal_of, self.classes)) == {_traversal_of(nn.Module)}

    def train(self, mode: bool = True) -> nn.Module:
        """For a tree in which no module overrides `train`."""
        if mode is True and all(map(dict.get, self.attributes, repeat("training"))):
            return self.modules[0]
        return nn.Module.train(self.modules[0], mode)


class _WatchedTree(_Tree):
    """With results that hold for as long as the model is unchanged.

    Its entries are read again only after a write to some watched dictionary.
    """

    def __init__(self, root: nn.Module) -> None:
        super().__init__(root)
        self.subtrees: list[_Tree] | None = None
        self._results: dict[str, tuple[object, Any]] = {}
        self._types, (self._tables, self._members) = self._read_types(), self._read_members()
        self._empty = [table for table in self._tables if not table]
        self._entries, self._epoch = self._read_entries(), object()
        self._weights = [member for member in self._members if isinstance(member, Tensor)]
        # A scripted module's tables are no dictionaries.
        self._is_watched = all(isinstance(table, dict) for table in self._tables)
        epoch.watch(*self.attributes, *(self._tables if self._is_watched else ()))

    def _read_types(self) -> object:
        return list(map(type, self.modules)), list(map(attrgetter(*_SETTERS), self.classes))

    def _read_members(self) -> tuple[list[Any], list[Any]]:
        tables = list(chain.from_iterable(map(itemgetter(CHILDREN, PARAMETERS), self.attributes)))
        return tables, list(chain.from_iterable(map(methodcaller("values"), filter(None, tables))))

    def _read_entries(self) -> object:
        tables, members = self._read_members()
        shadowed = list(map(contains, self.attributes, repeat("train")))
        return list(map(len, tables)), list(map(id, tables + members)), shadowed

    def holds(self) -> bool:
        now = epoch.current() if self._is_watched else object()
        if now is not self._epoch and self._read_entries() != self._entries:
            return False
        self._epoch = now
        return not any(self._empty) and self._read_types() == self._types

    def cached(self, name: str, compute: Callable[[], Any]) -> Any:
        key = list(map(type, self._weights)), [weight.numel() for weight in self._weights]
        if name not in self._results or self._results[name][0] != key:
            self._results[name] = key, compute()
        return self._results[name][1]


def _skippable_subtrees(root: nn.Module) -> list[_Tree]:
    """The largest ones in which `train()` does nothing but set the flags."""
    tree = _Tree(root)
    if len(tree.modules) < _SMALLEST_SUBTREE:
        return []
    is_stock = not any(map(_overrides_train, tree.classes))
    if is_stock and tree.is_plain and not any("train" in each for each in tree.attributes):
        return [tree]
    return [subtree for child in root.children() for subtree in _skippable_subtrees(child)]


def _overrides_train(cls: type) -> bool:
    """Or `__setattr__`, which sees the flag. That of normswap's generated classes ignores it."""
    methods = [vars(base).get(name) for base in cls.__mro__[:-1] for name in _SETTERS]
    homes = {_home(method) for method in methods if method is not None}
    return any(home != nn.Module.__module__ and not home.startswith("normswap.") for home in homes)


def _home(function: object) -> str:
    """The module that defines it. `functools.wraps` would copy `__module__`."""
    return str(getattr(function, "__globals__", {}).get("__name__"))


@contextlib.contextmanager
def _shadowing(name: str, methods: Iterable[tuple[nn.Module, object]]) -> Iterator[None]:
    """A method that the user has set on an instance stays."""
    shadows = [(vars(module), method) for module, method in methods]
    try:
        for attributes, method in shadows:
            if name not in attributes:
                attributes[name] = method
                epoch.discount_write(attributes)
        yield
    finally:
        for attributes, method in shadows:
            if attributes.get(name) is method:
                _unshadow(attributes, name)


def _unshadow(attributes: dict[str, Any], name: str) -> None:
    del attributes[name]
    epoch.discount_write(attributes)


class _Shortcuts:
    """Methods for one trainer. An exception may leave them on it, where they stay correct."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self._trees: dict[int, _WatchedTree] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Shortcuts, (self.trainer,)

    def _tree(self, root: nn.Module) -> _WatchedTree:
        tree = self._trees.get(id(root))
        if tree is None or not tree.holds():
            tree = self._trees[id(root)] = _WatchedTree(root)
        return tree

    def _cached(self, root: nn.Module, name: str, compute: Callable[[], Any]) -> Any:
        tree = self._tree(root)
        is_plain = tree.is_plain and _home(root.named_parameters) == nn.Module.__module__
        return tree.cached(name, compute) if is_plain else compute()

    def floating_point_ops(self, inputs: Any) -> Any:
        trainer = self.trainer
        count: Any = getattr(trainer.model, "num_parameters", None)

        def num_parameters(**options: bool) -> Any:
            if options != {"exclude_embeddings": True}:
                return count(**options)
            return self._cached(count.__self__, "count", partial(count, **options))

        is_stock = _home(count) == "transformers.modeling_utils"
        with _shadowing("num_parameters", [(trainer.model, num_parameters)] if is_stock else []):
            return type(trainer).floating_point_ops(trainer, inputs)

    def _clip_grad_norm(self, model: nn.Module) -> Any:
        walk = model.parameters

        def parameters(recurse: bool = True) -> Iterator[nn.Parameter]:
            yield from self._cached(model, "clip", lambda: list(walk())) if recurse else walk(False)

        is_stock = _home(walk) == nn.Module.__module__
        with _shadowing("parameters", [(model, parameters)] if is_stock else []):
            return type(self.trainer)._clip_grad_norm(self.trainer, model)

    def _prepare_context_parallel_inputs(self, model: nn.Module, inputs: Any) -> Any:
        """`Trainer.training_step` enters the context that this returns, and then calls `train`."""
        trainer = self.trainer
        context, inputs = type(trainer)._prepare_context_parallel_inputs(trainer, model, inputs)

        @contextlib.contextmanager
        def with_shadow() -> Iterator[None]:
            with context(), _shadowing("train", [(model, partial(self._train, model))]):
                yield

        # `prediction_step` and the steps of subclasses may run the model without calling `train`.
        caller = sys._getframe(1)
        is_stock = (caller.f_globals.get("__name__"), caller.f_code.co_name) == _TRAINING_STEP
        return with_shadow if is_stock else context, inputs

    def _train(self, model: nn.Module, mode: bool = True) -> nn.Module:
        """Runs every override of `train`, and skips the subtrees below them."""
        _unshadow(vars(model), "train")
        tree = self._tree(model)
        if tree.subtrees is None:
            tree.subtrees = _skippable_subtrees(model)
        with _shadowing("train", [(each.modules[0], each.train) for each in tree.subtrees]):
            return model.train(mode)


def install(trainer: object) -> None:
    """It changes this one trainer, and leaves the methods that the user has overridden."""
    remove(trainer)
    shortcuts = _Shortcuts(trainer)
    for name in _METHODS:
        if _home(getattr(trainer, name, None)) == _TRAINER:
            vars(trainer).setdefault(name, getattr(shortcuts, name))


def remove(trainer: object) -> None:
    for name in _METHODS:
        if isinstance(getattr(vars(trainer).get(name), "__self__", None), _Shortcuts):
            delattr(trainer, name)
