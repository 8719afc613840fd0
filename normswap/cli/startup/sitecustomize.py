"""Python imports this as it starts, in each process that a program under `normswap run` starts."""

import importlib.machinery
import importlib.util
import os
import sys

# The program may also start a Python of another environment, which has no normswap.
if "NORMSWAP_RUN" in os.environ and importlib.util.find_spec("normswap"):
    from normswap.cli import settings, watch

    watch.start()
    settings.ending().finish_at_exit()

# This file hides the environment's own `sitecustomize`, which must still run.
_others = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
_hidden = importlib.machinery.PathFinder.find_spec("sitecustomize", _others)
if __name__ == "sitecustomize" and _hidden and _hidden.loader:
    sys.modules[__name__] = importlib.util.module_from_spec(_hidden)
    _hidden.loader.exec_module(sys.modules[__name__])
