"""What this machine lacks for running the kernels, and how to get it.

The installer uses this before there is a torch, so torch is imported only where it is needed.
"""

from __future__ import annotations

import functools
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

OLDEST_DRIVER = {12: 525, 13: 580}
"""NVIDIA's driver that each major version of CUDA needs."""
TORCH_BUILDS = "https://pytorch.org/get-started/locally/"
PCI_DEVICES = Path("/sys/bus/pci/devices")

compiler_failure = ""
"""Why Triton's C compiler failed in this process. It would fail alike for every other kernel."""


def nvidia_smi(field: str) -> str:
    """A fact about the first NVIDIA card, or "" if no driver answers."""
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=30)
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.partition("\n")[0].strip()


@functools.cache
def why_gpu_is_unusable() -> str:
    """Why torch cannot use this machine's NVIDIA GPU. "" if it can, or if none is on offer."""
    import torch

    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or torch.cuda.is_available():
        return ""
    if not (driver := nvidia_smi("driver_version")):
        if not _has_nvidia_card():
            return ""
        return (
            "this machine has an NVIDIA GPU, but nvidia-smi finds none; install NVIDIA's driver "
            "and reboot, or start the container with --gpus all"
        )
    problem = f"torch {torch.__version__} cannot use the {nvidia_smi('name')}"
    if not (cuda := torch.version.cuda):
        return f"{problem}: it was built without CUDA; install a CUDA build from {TORCH_BUILDS}"
    needed = OLDEST_DRIVER.get(int(cuda.split(".")[0]), 0)
    if int(driver.split(".")[0]) < needed:
        return (
            f"{problem}: its CUDA {cuda} needs driver {needed} or newer, and this is {driver}; "
            f"update the driver, or install a build for an older CUDA from {TORCH_BUILDS}"
        )
    try:
        torch.cuda.init()
    except RuntimeError as error:
        problem += f" ({str(error).splitlines()[0]})"
    return f"{problem}; check CUDA_VISIBLE_DEVICES, and that driver {driver} runs CUDA {cuda}"


def _has_nvidia_card() -> bool:
    """On Linux, whether or not it has a driver. PCI's class 3 is display controllers."""
    return any(
        vendor.read_text().startswith("0x10de")
        and vendor.with_name("class").read_text().startswith("0x03")
        for vendor in PCI_DEVICES.glob("*/vendor")
    )


def explain_build_error(error: Exception) -> str:
    """Why Triton could not build a kernel. A failure of the C compiler is remembered."""
    global compiler_failure
    cause = (str(error).strip() or type(error).__name__).splitlines()[-1].rstrip(".")
    if isinstance(error, subprocess.CalledProcessError) and "-shared" in error.cmd:
        # Python's own message is the whole command, with a new temporary folder each time.
        failed = f"{error.cmd[0]} could not compile Triton's C code, and has printed why"
        compiler_failure = _missing_build_tools() or failed
    elif isinstance(error, FileNotFoundError) or "C compiler" in cause:
        compiler_failure = _missing_build_tools()
    return compiler_failure or f"Triton could not build its kernel ({cause})"


def _missing_build_tools() -> str:
    """Looks where Triton does, and names all that is missing at once."""
    missing = {}
    chosen = os.environ.get("CC")
    if not any(map(shutil.which, [chosen] if chosen else ["gcc", "clang"])):
        missing["gcc"] = f"the C compiler that CC names ({chosen})" if chosen else "a C compiler"
    # Debian's default scheme, posix_local, is not where its headers are.
    headers = Path(sysconfig.get_paths("posix_prefix")["include"])
    if not (headers / "Python.h").exists():
        package = f"python{sys.version_info.major}.{sys.version_info.minor}-dev"
        missing[package] = f"Python's headers (Python.h in {headers})"
    if not missing:
        return ""
    return (
        f"Triton needs {' and '.join(missing.values())}, which this machine lacks; "
        f"on Debian or Ubuntu, run `apt install {' '.join(missing)}`"
    )
