"""Makes .venv, and installs normswap there with one extra. The Makefile runs this.

    python scripts/install.py EXTRA [pip's arguments for a torch of your choice]

It must start on Pythons that normswap does not support, to say which ones will do.
"""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = Path(".venv")
PYTHONS = {"finetune": ((3, 10), (3, 15)), "dev": ((3, 11), (3, 14))}
"""The oldest and the newest Python for which each extra's dependencies are published."""


def ask(python: str, expression: str) -> str:
    """The expression's value in that Python, or "" if it has none."""
    code = f"import importlib.metadata as m, sysconfig; print({expression})"
    done = subprocess.run([python, "-c", code], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    return done.stdout.decode().strip()


def numbers(version: str) -> "tuple[int, ...]":
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def run(*command: str) -> None:
    status = subprocess.call(command)
    if status:
        sys.exit(status)


def check_python(extra: str, version: "tuple[int, ...]") -> None:
    oldest, newest = PYTHONS[extra]
    if not oldest <= version <= newest:
        first, last, ours = (".".join(map(str, each)) for each in (oldest, newest, version))
        sys.exit(
            f"error: the {extra} dependencies need Python {first} to {last}, and this is {ours}; "
            f"{'delete .venv, and ' * VENV.exists()}give make another, as in PYTHON=python3.12"
        )


def check_torch(version: str) -> None:
    oldest = re.search(r'"torch>=([\d.]+)"', (ROOT / "pyproject.toml").read_text("utf-8"))[1]
    if numbers(version) < numbers(oldest):
        sys.exit(
            f"error: torch {version} is installed, and normswap needs {oldest} or newer; "
            "upgrade it, or give make TORCH=torch for a new one in .venv"
        )


def default_torch(python: "tuple[int, ...]") -> str:
    """The release that the tests have run with on this kind of machine."""
    sys.path.insert(0, str(ROOT))
    from normswap import machine

    driver = machine.nvidia_smi("driver_version")
    if driver:
        # PyPI's builds of every torch that normswap supports are for CUDA 13.
        needed, capability = machine.OLDEST_DRIVER[13], machine.nvidia_smi("compute_cap")
        if numbers(driver) < (needed,) or numbers(capability) < (7, 5):
            sys.exit(
                f"error: the default torch needs driver {needed} or newer and a card from Turing "
                f"on, and this is a {machine.nvidia_smi('name')} with driver {driver}. Pick a "
                f"build for CUDA 12 at {machine.TORCH_BUILDS} and give make pip's arguments for "
                "it, as in TORCH='torch --index-url URL'"
            )
    if python >= (3, 15):
        return "torch"  # Neither release below is built for it.
    return "torch==2.11.0" if driver else "torch==2.13.0"


def main(extra: str, *chosen: str) -> None:
    ours, is_made = str(VENV / "bin" / "python"), (VENV / "bin" / "pip").exists()
    python = sys.version_info[:2]
    if is_made:
        python = numbers(ask(ours, "sysconfig.get_python_version()")) or python
    check_python(extra, python)

    # The torch is the first of these: the chosen one, .venv's, this Python's, the default.
    in_venv = ask(ours, "m.version('torch')") if is_made else ""
    outside = ask(sys.executable, "m.version('torch')") if python == sys.version_info[:2] else ""
    if not chosen and (in_venv or outside):
        check_torch(in_venv or outside)
    wanted = chosen or (() if in_venv or outside else (default_torch(python),))

    if not is_made:
        run(sys.executable, "-m", "venv", str(VENV))
    link = Path(ask(ours, "sysconfig.get_path('purelib')"), "outside-torch.pth")
    pip, record = (ours, "-m", "pip", "install", "--quiet"), VENV / "torch-arguments"
    if wanted and not (in_venv and record.exists() and record.read_text() == " ".join(wanted)):
        print("Installing", *wanted, flush=True)
        link.unlink(missing_ok=True)
        # To pip, a build for another CUDA is the same torch.
        run(*pip, *["--force-reinstall"] * bool(in_venv), *wanted)
        record.write_text(" ".join(wanted))
    elif not in_venv:
        # Unlike --system-site-packages, this also reaches a torch in another virtual environment.
        folder = ask(sys.executable, "m.distribution('torch').locate_file('')")
        print(f"Using torch {outside} from {folder}", flush=True)
        link.write_text(f"import site; site.addsitedir({folder!a})")
    # With its version named, pip stops before it would replace this torch.
    torch = "torch==" + ask(ours, "m.version('torch')")
    print(f"Installing normswap[{extra}]", flush=True)
    run(*pip, "--editable", f".[{extra}]", torch)


if __name__ == "__main__":
    main(*sys.argv[1:])
