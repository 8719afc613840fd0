"""One file for each fusion. Where two patterns want the same expression, the earlier gets it."""

from normswap.fuse.fusions import (
    activated,
    activation,
    gated,
    inline_norm,
    modulation,
    residual,
    rotary,
)

FUSIONS = (
    residual.FUSION,
    inline_norm.FUSION,
    rotary.FUSION,
    gated.FUSION,
    activated.FUSION,
    modulation.FUSION,
    activation.FUSION,
)
