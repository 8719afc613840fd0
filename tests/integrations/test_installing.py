import shutil
import subprocess
import warnings

import pytest
import torch

import normswap
from normswap import Kernel, Quant, functional
from normswap.runtime import backend
from tests.support import DEVICE, ROOT, needs_gpu, python, randn


def test_importing_loads_nothing_heavy_and_leaves_cuda_alone():
    code = """
import sys, torch
before = set(sys.modules)
import normswap
assert set(sys.modules) - before <= set(normswap.old_pickles.NAMES) | {"normswap", "normswap.old_pickles", "__future__"}
normswap.patch(torch.nn.LayerNorm(8))(torch.ones(2, 8))
print([name for name in ("triton", "transformers", "lightning") if name in sys.modules], torch.cuda.is_initialized())
"""
    assert python("-c", code).stdout == "[] False\n"


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.exhaustive)])
def test_it_installs_and_runs_outside_the_checkout(source, tmp_path):
    project, site = tmp_path / "project", tmp_path / "site"
    shutil.copytree(
        ROOT / "normswap", project / "normswap", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, project)
    if source == "wheel":
        python("-m", "build", "--wheel", "--no-isolation", project)
        (target,) = project.glob("dist/*.whl")
    elif shutil.which("git"):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        for command in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
            subprocess.run(["git", *command], cwd=project, check=True, capture_output=True)
        target = f"git+file://{project}"
    else:
        pytest.skip("needs git")
    python(
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--target",
        site,
        target,
    )
    code = "import normswap, torch; print(normswap.__file__, normswap.report(normswap.patch(torch.nn.RMSNorm(8))))"
    output = python("-c", code, env={"PYTHONPATH": str(site)}, cwd=tmp_path).stdout
    assert output.startswith(str(site))
    assert "norms: 1 taken" in output
    assert (site / "normswap" / "py.typed").exists()
    assert (site / "bin" / "normswap").exists()


def test_without_triton_auto_warns_once_and_triton_raises():
    code = f"""
import sys, warnings
sys.modules["triton"] = None
import torch, normswap
from normswap.runtime import backend
warnings.simplefilter("always")
model, x = normswap.patch(torch.nn.LayerNorm(8, device="{DEVICE}")), torch.randn(3, 8, device="{DEVICE}")
assert torch.equal(model(x), torch.nn.functional.layer_norm(x, (8,)))
for _ in range(2):
    assert backend.why_not_triton(normswap.Kernel.AUTO, torch.device("cuda"))
normswap.functional.rms_norm(x, kernel="triton")
"""
    errors = python("-c", code, succeeds=False).stderr
    assert errors.count("RuntimeWarning: normswap runs plain PyTorch: Triton") == 1
    assert 'RuntimeError: kernel="triton" cannot run' in errors


def test_triton_on_a_cpu_tensor_is_a_clear_error():
    code = (
        "import torch, normswap; normswap.functional.layer_norm(torch.ones(2, 8), kernel='triton')"
    )
    done = python("-c", code, env={"TRITON_INTERPRET": None}, succeeds=False)
    assert 'kernel="triton" needs a CUDA tensor, got cpu' in done.stderr


@needs_gpu
def test_without_a_c_compiler_auto_warns_once_and_runs_pytorch(tmp_path):
    code = """
import warnings, torch, normswap
warnings.simplefilter("always")
layer = normswap.SwishLayerNorm(8, device="cuda")
for rows in (2, 3):
    layer(torch.ones(rows, 8, device="cuda")).sum().backward()
print(normswap.report(layer).swapped[0].backend)
"""
    done = python("-c", code, env={"PATH": "", "CC": None, "TRITON_CACHE_DIR": str(tmp_path)})
    assert done.stdout == "pytorch\n"
    assert done.stderr.count("RuntimeWarning: normswap runs plain PyTorch") == 1


def test_a_card_without_fp8_falls_back_and_reports(monkeypatch):
    launcher = pytest.importorskip("normswap.launch.compile")
    old = launcher.DeviceProperties(launcher.GPUTarget("cuda", 80, 32), 108, 166_912)
    monkeypatch.setattr(launcher, "device_properties", lambda device: old)
    monkeypatch.setattr(backend, "why_not_triton", lambda kernel, device: "")
    layer = normswap.FusedRMSNorm(40, quant=Quant(torch.float8_e4m3fn), device=DEVICE)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert layer(randn(3, 40)).dequantize().isfinite().all()
    (entry,) = normswap.report(layer).swapped
    assert (entry.backend, "no float8" in entry.reason, len(caught)) == ("pytorch", True, 1)
    with pytest.raises(RuntimeError, match="no float8"):
        functional.rms_norm(randn(3, 40), kernel=Kernel.TRITON, quant=layer.quant)
