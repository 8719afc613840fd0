"""The suite runs the real kernels: on a GPU if there is one, else in Triton's interpreter.

Where Triton is not installed, as on a Mac, a test that fails for want of it is skipped.
"""

import collections
import importlib.util
import os
import re

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
torch.backends.cudnn.allow_tf32 = False
# With cuDNN's attention, stock Flux's gradients can be NaN.
torch.backends.cuda.enable_cudnn_sdp(False)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = collections.Counter()
    for item in items:
        if sampled := item.get_closest_marker("sampled"):
            if seen[item.function] % sampled.args[0]:
                item.add_marker("exhaustive")
            seen[item.function] += 1


HAS_TRITON = importlib.util.find_spec("triton") is not None
_NO_TRITON = re.compile(r"No module named \W+triton")


def _skip_for_want_of_triton(report, path):
    """The report's text has the whole chain of exceptions, and a child process's errors."""
    if not HAS_TRITON and report.failed and _NO_TRITON.search(report.longreprtext):
        report.outcome, report.longrepr = "skipped", (str(path), 0, "Skipped: needs Triton")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _skip_for_want_of_triton((yield), collector.path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _skip_for_want_of_triton((yield), item.path)
