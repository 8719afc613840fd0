"""Running a prologue or an epilogue: each stage's operand, its forward and its backward.

`io` holds the tensors, `strides` their strides, `numbers` the run-time numbers and `K` all that
the kernel is specialised on. A tensor that the call does not have is `None`, and costs nothing.
`links` is `K.prologue` or `K.epilogue`; `launch.links.Link` describes its items.
"""

import triton.language as tl

from normswap.kernels import access
from normswap.kernels.jit import helper


@helper
def load_shared(io, strides, first, links: tl.constexpr, K: tl.constexpr):
    """For each stage, its operand if that is the same for all rows."""
    operands = ()
    for s in tl.static_range(len(links)):
        if links[s].source == "shared":
            operands += (access.load_shared(io[links[s].slot], strides[links[s].slot], first, K),)
        else:
            operands += (access.nothing(K),)
    # Triton cannot return an empty tuple.
    return operands + (access.nothing(K),)


@helper
def load_operand(io, strides, rows, first, shared, normalized, link: tl.constexpr, K: tl.constexpr):
    if link.source == "rows":
        operand = access.load(io[link.slot], strides[link.slot], rows, first, K)
    elif link.source == "random":
        operand = access.draw_bits(io.seed, rows, first, K)
    elif link.source == "cos_sin":
        cos = access.load_angles(io.cos, strides.cos, rows, link.stage, K)
        operand = (cos, access.load_angles(io.sin, strides.sin, rows, link.stage, K))
    elif link.source == "input":
        operand = normalized
    else:
        operand = shared
    return operand


@helper
def load(io, strides, rows, first, shared, normalized, links: tl.constexpr, K: tl.constexpr):
    """Each stage's operand. `normalized` is what the norm was given."""
    operands = ()
    for s in tl.static_range(len(links)):
        operands += (load_operand(io, strides, rows, first, shared[s], normalized, links[s], K),)
    return operands + (access.nothing(K),)


@helper
def step(values, operand, numbers, link: tl.constexpr, K: tl.constexpr):
    if link.source == "cos_sin":
        cos, sin = operand
        results = link.forward(values, cos, sin, link.stage, K)
    else:
        results = ()
        for i in tl.static_range(len(values)):
            results += (link.forward(values[i], operand[i], numbers[link.number], link.stage, K),)
    return results


@helper
def forward(values, operands, numbers, links: tl.constexpr, K: tl.constexpr):
    """The tape: each stage's input, and then the last one's result."""
    tape = (values,)
    for s in tl.static_range(len(links)):
        tape += (step(tape[s], operands[s], numbers, links[s], K),)
    return tape


@helper
def step_back(dys, values, operand, numbers, link: tl.constexpr, K: tl.constexpr):
    if link.source == "cos_sin":
        cos, sin = operand
        dvalues = link.backward(dys, cos, sin, link.stage, K)
        doperand = dys
    else:
        dvalues, doperand = (), ()
        for i in tl.static_range(len(dys)):
            dvalue, dpiece = link.backward(
                dys[i], values[i], operand[i], numbers[link.number], link.stage, K
            )
            dvalues += (dvalue,)
            doperand += (dpiece,)
    return dvalues, doperand


@helper
def backward(dys, tape, operands, numbers, links: tl.constexpr, K: tl.constexpr):
    """The gradient of the first stage's input, and that of each stage's operand."""
    doperands = (dys,)
    for s in tl.static_range(len(links) - 1, -1, -1):
        dys, doperand = step_back(dys, tape[s], operands[s], numbers, links[s], K)
        doperands = (doperand,) + doperands
    return dys, doperands


@helper
def store_gradients(io, strides, rows, first, doperands, links: tl.constexpr, K: tl.constexpr):
    """Stores the operands' gradients that are not reduced over rows."""
    for s in tl.static_range(len(links)):
        if links[s].gradient == "stored":
            access.store(
                io[links[s].gradient_slot],
                strides[links[s].gradient_slot],
                rows,
                first,
                doperands[s],
                K,
            )


@helper
def add(pieces, others):
    sums = ()
    for i in tl.static_range(len(pieces)):
        sums += (pieces[i] + others[i],)
    return sums


@helper
def add_input_gradients(dinput, doperands, links: tl.constexpr):
    """Adds the share of the stages whose operand is the norm's input."""
    for s in tl.static_range(len(links)):
        if links[s].source == "input":
            dinput = add(dinput, doperands[s])
    return dinput
