"""Python's and NumPy's own random generators, from which a block's code may draw."""

from __future__ import annotations

import pickle
import random

import numpy


class HostGenerators:
    """Their states, which a graph cannot advance.

    Another thread may draw from them at any time, so a move counts only for code that names them.
    """

    def __init__(self) -> None:
        self._python, self._numpy = random.getstate(), numpy.random.get_state(legacy=False)

    def have_moved(self) -> bool:
        state = numpy.random.get_state(legacy=False)
        return random.getstate() != self._python or pickle.dumps(state) != pickle.dumps(self._numpy)

    def restore(self) -> None:
        random.setstate(self._python)
        numpy.random.set_state(self._numpy)
