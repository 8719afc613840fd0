"""Our launches, as a C function that is compiled against NVIDIA's own header sees them."""

import ctypes
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from triton.backends import nvidia

from normswap.launch import driver as cuda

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


def bound():
    function = cuda.Function(handle=2**41, device=3, threads=128, shared_memory=70_000)
    return cuda.bind(function, (2**31 - 1, 5), [2, 0], [("i", -7), ("d", 1e-6), ("q", 2**35)])


def test_the_driver_gets_each_calls_arguments_also_on_a_thread_without_a_context(driver):
    run = bound()
    for a, b in torch.empty(2, 2, 4):
        run([a, None, b])
        assert ctypes.string_at(driver.seen).decode() == (
            f"{2**31 - 1} 5 1, 128 1 1, 70000 {2**40 + 3} 0, {2**41} 0, "
            f"{b.data_ptr()} {a.data_ptr()} -7 1e-06 {2**35}"
        )


def test_an_error_is_raised_and_the_next_launch_still_runs(driver):
    run, tensors, refusal = bound(), torch.empty(3, 4), ctypes.c_int.in_dll(driver, "refusal")
    refusal.value = 700
    with pytest.raises(RuntimeError, match="CUDA error 700 in a launch: refused"):
        run(tensors.unbind())
    refusal.value = 0
    run(tensors.unbind())
