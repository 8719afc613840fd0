"""Rotary embeddings that no site can fuse. They only get a row in the report."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torch import nn

from normswap.fuse.fusions import rotary
from normswap.fuse.method import Place
from normswap.patched.state import Row
from normswap.reasons import Reason
from normswap.recognize import lookalike
from normswap.recognize.modules import original_class


def uncovered(module: nn.Module, places: Sequence[Place]) -> Iterator[Row]:
    # A helper object, such as diffusers' attention processor, is no module and is not rewritten.
    helpers = [type(value) for value in vars(module).values() if callable(value)]
    if not any(place.fusion is rotary.FUSION for place in places):
        if any(map(lookalike.shows_a_rotation, [original_class(module), *helpers])):
            yield Row("", rotary.FUSION.name, Reason.ROTATION_ELSEWHERE, has_run=False)
