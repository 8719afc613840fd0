"""The marks that tracing has made, where the choice of kernels and the report look them up."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Literal

from torch import fx

from normswap.reasons import Reason
from normswap.spec import Kernel

Role = Literal["norm", "block", "rotating block"]

COMPILED = str(Reason.COMPILED)

KEY = "normswap"
"""In a node's `meta`: the tokens of the marks around it, from the innermost."""


@dataclass
class Mark:
    """A stretch of a graph, and how it was compiled. A reason is "" if our kernel took it.

    Attributes:
        first: how many operations `graph` had before it.
        reason: about the norm itself, or about a block's rotation.
        add_reason: about the add before a norm.
    """

    role: Role
    kernel: Kernel
    graph: weakref.ref[fx.Graph]
    first: int
    reason: str = COMPILED
    add_reason: str = COMPILED


MARKS: dict[str, Mark] = {}
"""By token. A compiled call leaves that where an eager one leaves its reason."""
