"""Other frameworks' fused norms, with their signatures, on normswap's kernels."""

from normswap.compat import paddle

__all__ = ["paddle"]
