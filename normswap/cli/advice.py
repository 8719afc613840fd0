"""The last line of `normswap bench`: what to do, going by the times and the memory measured."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, NamedTuple

NOISE = 1.02
"""A smaller speed-up is within run-to-run noise."""
_LESS_MEMORY = 0.95


class Advice(NamedTuple):
    choice: Literal["patch", "patch and compile", "neither"]
    line: str


class _Option(NamedTuple):
    milliseconds: float
    peak: float | None

    def beats(self, simpler: _Option) -> bool:
        """Whether it is faster, or as fast in less memory."""
        speed = simpler.milliseconds / self.milliseconds
        return speed >= NOISE or (speed > 1 / NOISE and self.memory(simpler) <= _LESS_MEMORY)

    def memory(self, other: _Option) -> float:
        return self.peak / other.peak if self.peak and other.peak else 1.0

    def beside(self, other: _Option, name: str) -> str:
        text = f"{other.milliseconds / self.milliseconds:.2f} times as fast as {name}"
        return text + f", in {self.memory(other):.0%} of the memory" * bool(self.peak)


def advise(milliseconds: Mapping[str, float], peaks: Mapping[str, float]) -> Advice:
    """The keys are those of `bench`'s results, where "_eager" marks that compiling was tried."""
    options = {name: _Option(value, peaks.get(name)) for name, value in milliseconds.items()}
    suffix = "_eager" if "stock_eager" in options else ""
    stock, patched = options["stock" + suffix], options["patched" + suffix]

    # From the least trouble to the most; each must beat the best before it.
    steps = [("patch", patched)]
    steps += [("compile", options["stock"]), ("both", options["patched"])] if suffix else []
    name, best = "stock", stock
    for candidate, option in steps:
        if option.beats(best):
            name, best = candidate, option

    advice = {
        "stock": Advice("neither", f"No clear gain: patched is {patched.beside(stock, 'stock')}."),
        "patch": Advice("patch", f"The step is {best.beside(stock, 'stock')}."),
        "both": Advice("patch and compile", f"The step is {best.beside(stock, 'stock')}."),
        "compile": Advice(
            "neither",
            f"Compiling alone is {best.beside(stock, 'stock')}, and patching adds nothing to it.",
        ),
    }[name]
    line = f"Advice: {advice.choice}. {advice.line}"
    if not suffix:
        line += " Compiling was not measured; add --compile."
    elif name in ("stock", "patch"):
        line += " Compiling adds nothing."
    if "liger" in options and options["liger"].beats(best):
        line += f" Liger does better: {options['liger'].beside(stock, 'stock')}."
    return advice._replace(line=line)
