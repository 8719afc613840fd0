"""Our launches, as a C function that is compiled against NVIDIA's own header sees them."""

import contextlib
import ctypes
import re
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import pytest
import torch
from triton.backends import nvidia
from triton.backends.compiler import GPUTarget

from normswap.launch import compile as compiling
from normswap.launch import driver as cuda
from normswap.launch.compile import DeviceProperties, Integer, Launch, Loaded, Pointer

DRIVER = """
#include <cuda.h>
#include <stdio.h>

char seen[256];
int has_context, refusal;

CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction f, void **p, void **extra) {
    if (!has_context) return CUDA_ERROR_INVALID_CONTEXT;
    sprintf(seen, "%u %u %u, %u %u %u, %u %zu %u, %zu %zu, %zu %zu %d %g %lld",
            c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY, c->blockDimZ,
            c->sharedMemBytes, (size_t)c->hStream, c->numAttrs, (size_t)f, (size_t)extra,
            *(size_t *)p[0], *(size_t *)p[1], *(int *)p[2], *(double *)p[3], *(long long *)p[4]);
    return refusal;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext *c, CUdevice d) { *c = (CUcontext)(8L + d); return 0; }
CUresult cuCtxSetCurrent(CUcontext c) { has_context = c == (CUcontext)11; return 0; }
CUresult cuGetErrorString(CUresult e, const char **text) { *text = "refused"; return 0; }
"""


@pytest.fixture
def driver(tmp_path, monkeypatch):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    include, library = Path(nvidia.__file__).parent / "include", tmp_path / "driver.so"
    command = ["cc", "-shared", "-fPIC", "-I", include, "-o", library, "-x", "c", "-"]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    driver = ctypes.CDLL(str(library))
    monkeypatch.setattr(cuda, "library", lambda: driver)
    monkeypatch.setattr(cuda, "current_stream", lambda device: 2**40 + device)
    return driver


def bound(make_fallback=None):
    function = cuda.Function(handle=2**41, device=3, threads=128, shared_memory=70_000)
    return cuda.bind(
        function, (2**31 - 1, 5), [2, 0], [("i", -7), ("d", 1e-6), ("q", 2**35)], make_fallback
    )


def test_the_driver_gets_each_calls_arguments_also_on_a_thread_without_a_context(driver):
    run = bound()
    for a, b in torch.empty(2, 2, 4):
        run([a, None, b])
        assert ctypes.string_at(driver.seen).decode() == (
            f"{2**31 - 1} 5 1, 128 1 1, 70000 {2**40 + 3} 0, {2**41} 0, "
            f"{b.data_ptr()} {a.data_ptr()} -7 1e-06 {2**35}"
        )


def test_an_error_of_both_launchers_is_raised_and_the_next_launch_still_runs(driver):
    run = bound(lambda: mock.Mock(side_effect=RuntimeError("Triton Error")))
    tensors, refusal = torch.empty(3, 4), ctypes.c_int.in_dll(driver, "refusal")
    refusal.value = 700
    with pytest.raises(RuntimeError, match="CUDA error 700 in a launch: refused"):
        run(tensors.unbind())
    refusal.value = 0
    run(tensors.unbind())


@pytest.fixture
def on_a_large_card(driver, monkeypatch):
    """Binds a kernel that needs this much shared memory. Also returns Triton's launcher of it."""
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(compiling, "current_stream", cuda.current_stream)
    monkeypatch.setattr(compiling, "load", lambda *_: Loaded(2**41, 32, 0))
    monkeypatch.setattr(Launch, "scalars", lambda *_: [("i", -7), ("d", 1e-6), ("q", 9)])
    card = DeviceProperties(GPUTarget("cuda", 107, 32), 200, 2**19, index=3)
    pointers = (Pointer("x", torch.float32), None, Pointer("y", torch.float32))
    launch = Launch(None, (6, 5), (pointers, Integer(-7, type="i32"), 1e-6, Integer(9)))

    def bind(shared):
        compiled = mock.MagicMock(metadata=mock.Mock(shared=shared, num_warps=4))
        monkeypatch.setattr(Launch, "compile", lambda *_: compiled)
        return launch.bind(card, {"x": 1, "y": 0}), compiled[6, 5, 1]

    return bind


@pytest.mark.parametrize("excess", [0, 1])
def test_a_launch_that_needs_an_attribute_is_left_to_triton(excess, on_a_large_card, driver):
    run, tritons = on_a_large_card(cuda.MAX_SHARED_MEMORY + excess)
    run(torch.empty(2, 4).unbind())
    assert (tritons.called, ctypes.string_at(driver.seen) == b"") == (excess, excess)


def test_the_limit_for_that_is_tritons():
    source = (Path(nvidia.__file__).parent / "driver.c").read_text()
    if "CU_LAUNCH_ATTRIBUTE_SHARED_MEMORY_MODE" not in source:
        pytest.skip("this Triton has no such attribute")
    (limit,) = re.findall(r"if \(shared_memory > (\d+) \* 1024\)", source)
    assert int(limit) * 1024 == cuda.MAX_SHARED_MEMORY


def test_triton_takes_over_from_a_refused_launch_with_one_warning(on_a_large_card, driver):
    (run, tritons), (y, x) = on_a_large_card(1024), torch.empty(2, 4)
    ctypes.c_int.in_dll(driver, "refusal").value = 1
    with pytest.warns(RuntimeWarning, match="slower launcher.*CUDA error 1 in a launch") as said:
        run([y, x])
        run([y, x])
    assert len(said) == 1
    assert tritons.call_args_list == [mock.call((x, None, y), -7, 1e-6, 9, stream=2**40 + 3)] * 2
