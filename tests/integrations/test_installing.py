import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
import warnings
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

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


def install(source, folder):
    """Installs a copy of the project into a new environment, and returns a way to run commands there.

    The environment borrows this one's packages, but not its editable install of the checkout, which
    would supply any module that the distribution lacks.
    """
    project, home, work = folder / "project", folder / "venv", folder / "work"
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
        target = f"git+{project.as_uri()}"
    else:
        pytest.skip("needs git")

    venv.create(home, symlinks=os.name == "posix")
    paths = sysconfig.get_paths(vars={"base": home, "platbase": home})
    borrowed = [path for path in sys.path if any(Path(path).glob("*.dist-info"))]
    Path(paths["purelib"], "borrowed.pth").write_text("\n".join(borrowed))
    # A user has set neither of these.
    env = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "TRITON_INTERPRET")}
    work.mkdir()

    def run(program, *arguments, status=0):
        command = [Path(paths["scripts"], program), *arguments]
        done = subprocess.run(command, cwd=work, env=env, capture_output=True, text=True)
        assert done.returncode == status, done.stdout[-3000:] + done.stderr[-6000:]
        return done

    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    run("python", "-m", "pip", "install", *offline, target)
    shutil.rmtree(project)
    return run, Path(paths["purelib"], "normswap"), work


def examples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.S | re.M)


def commands(page):
    lines = [line for block in examples(page, "sh") for line in block.splitlines()]
    return [shlex.split(line, comments=True) for line in lines]


def run_bench(run, command):
    """Without a GPU, its options must still be accepted."""
    if DEVICE == "cpu":
        assert "no GPU" in run(*command, status=2).stderr
    else:
        assert "Advice: " in run(*command).stdout


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.exhaustive)])
def test_it_installs_and_runs_outside_the_checkout(source, tmp_path):
    run, package, _ = install(source, tmp_path)
    code = "import normswap, torch; print(normswap.__file__, normswap.report(normswap.patch(torch.nn.RMSNorm(8))))"
    output = run("python", "-c", code).stdout
    assert output.startswith(str(package))
    assert "norms: 1 taken" in output
    assert run("normswap", "--version").stdout == f"normswap {normswap.__version__}\n"
    installed, written = (
        {path.relative_to(folder) for path in folder.rglob("*.py")}
        for folder in (package, ROOT / "normswap")
    )
    assert installed == written
    assert (package / "py.typed").exists()


@pytest.mark.hub
@pytest.mark.exhaustive
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_readmes_examples_run_as_written(source, tmp_path):
    pytest.importorskip("trl")
    run, _, work = install(source, tmp_path)
    (script,) = examples("README.md", "python")
    (work / "train.py").write_text(script)
    # `make` works in the clone, and test_machine.py runs it.
    train, wrapped, inspect, bench = [c for c in commands("README.md") if c[0] != "make"]

    printed = run(*train).stdout
    assert ("61 taken" if DEVICE == "cuda" else "the input is on cpu") in printed
    assert re.search(r"LoRA layers: (210 taken|0 taken, 210 left)", printed)
    assert list(work.glob("outputs/sums/*/adapter_model.safetensors"))

    lines = script.splitlines()
    (work / "train.py").write_text("\n".join(line for line in lines if "the one line" not in line))
    summary = re.search(r"normswap: .*norms: \d+ taken.*", run(*wrapped).stderr)[0]
    assert ("blocks to replay" in summary) == (DEVICE == "cuda")
    assert "norms: 61 taken, 0 left" in run(*inspect).stdout
    run_bench(run, bench)


@pytest.mark.hub
@pytest.mark.exhaustive
def test_the_guides_examples_run_as_written(tmp_path):
    for library in ("trl", "bitsandbytes"):
        pytest.importorskip(library)
    run, _, work = install("wheel", tmp_path)
    printed = ""
    for script in examples("docs/guide.md", "python"):
        (work / "example.py").write_text(script)
        printed += run("python", "example.py").stdout
    assert "add + RMSNorm" in printed
    assert "not run yet" not in printed
    (bench,) = commands("docs/guide.md")
    run_bench(run, bench)


AT_THE_LOWER_BOUNDS = {
    "finetune": [
        "integrations/test_hugging_face.py::test_lora_trains_saves_and_merges",
        "recipes/test_language_models.py::test_accumulated_batches_train_as_one_large_batch",
        "replay/test_trainers.py::test_the_trainer_ends_at_the_same_weights",
        "unpad/test_trainers.py::test_lightning_ends_at_stocks_weights",
    ],
    "recipes": [
        "integrations/test_trainers.py::test_dpo_with_its_reference_model",
        "recipes/test_images.py::test_diffusion_trains_as_stock_does_and_its_adapters_load",
        "recipes/test_images.py::test_images_are_read_as_a_viewer_shows_them",
        "recipes/test_language_models.py::test_qlora_learns_as_stock_does",
    ],
}


def lower_bounds(extra):
    """As pins. torch and Triton are too large to fetch, and stay as they are."""
    project = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text("utf-8"))[
        "project"
    ]
    extras = project["optional-dependencies"]
    lines = [*project["dependencies"], *extras["finetune"], *extras[extra]]
    needed = [each for each in map(Requirement, lines) if not each.marker or each.marker.evaluate()]
    bounds = {each.name: bound.version for each in needed for bound in each.specifier}
    # transformers imports `kernels` if it is installed, so that must be of its time too.
    bounds["transformers[kernels]"] = bounds.pop("transformers")
    return [f"{name}=={bounds[name]}" for name in bounds.keys() - {"torch", "triton"}]


@pytest.mark.hub
@pytest.mark.exhaustive
@pytest.mark.parametrize("extra", AT_THE_LOWER_BOUNDS)
def test_jobs_match_stock_with_the_oldest_libraries_that_are_admitted(extra, tmp_path):
    if extra == "recipes" and sys.version_info >= (3, 13):
        pytest.skip("the oldest pandas, Pillow and scikit-learn have no wheels for this Python")
    run, _, _ = install("wheel", tmp_path)
    run("python", "-m", "pip", "install", "--only-binary=:all:", *lower_bounds(extra))
    tests = [f"{ROOT}/tests/{name}" for name in AT_THE_LOWER_BOUNDS[extra]]
    # The borrowed, newer libraries declare plugins that the older ones lack.
    options = ["-q", "--disable-plugin-autoload", "-p", "no:cacheprovider"]
    printed = run("python", "-m", "pytest", *options, *tests).stdout
    assert "skipped" not in printed.splitlines()[-1]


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
