"""What lets the same source run compiled and in Triton's interpreter."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


def helper(function):
    """`triton.jit` for a function that only kernels call.

    The interpreter would patch the whole language again on every such call, which takes most of
    its time. The kernel's own patch is still in force, so it gets the bare function.
    """
    jitted = triton.jit(function)
    return jitted.rewrite() if INTERPRETED and hasattr(jitted, "rewrite") else jitted


def static(value):
    """A field of a constant: a `tl.constexpr` for the compiler, and bare for the interpreter."""
    return value if INTERPRETED else tl.constexpr(value)
