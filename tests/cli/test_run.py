"""`normswap run` changes its whole process, so each test starts one."""

import json
import os
import sys

import pytest
import torch
import transformers

from tests.folders import offline, save_model  # noqa: F401
from tests.support import ON_CPU, python

pytestmark = pytest.mark.usefixtures("offline")

RUN = ("-m", "normswap", "run")
SHOW = """
import atexit, os, pickle, sys, threading, time, neighbour
heavy = {"torch", "transformers", "lightning"} & set(sys.modules)
print(__name__, __file__, __package__, __spec__ and __spec__.name, type(__builtins__))
print(sys.argv, sys.path[0], heavy)

class Checkpoint: ...
def save(delay):
    time.sleep(delay)
    print(pickle.dumps(Checkpoint()))
atexit.register(save, 0)
threading.Thread(target=save, args=[0.1]).start()
sys.exit(3)
"""


@pytest.mark.parametrize("program", [["tool/show.py"], ["-m", "show"], ["tool"]])
def test_a_program_runs_as_under_python_and_its_status_is_passed_on(program, tmp_path):
    (folder := tmp_path / "tool").mkdir()
    for name in ("show.py", "__main__.py"):
        (folder / name).write_text(SHOW)
    (folder / "neighbour.py").touch()
    command = [*program, "--kernel", "a b", "--r", "16", "-m", "--", "-h"]
    where = {"cwd": folder if "-m" in program else tmp_path, "succeeds": False}
    done = python(*RUN, *command, **where)
    assert (done.returncode, done.stdout) == (3, python(*command, **where).stdout)
    assert "nothing was patched" in done.stderr


def test_an_exception_ends_the_run_with_its_traceback(tmp_path):
    (script := tmp_path / "fail.py").write_text("import no_such_package")
    for program in ([script], ["-m", "fail"]):
        done = python(*RUN, *program, cwd=tmp_path, succeeds=False)
        assert done.returncode == 1
        assert done.stderr.endswith("No module named 'no_such_package'\n")


@pytest.mark.parametrize(
    ("program", "message"),
    [
        ([], "run needs a script, or -m and a module"),
        (["missing.py"], "there is no script named 'missing.py'"),
        (["-m", "missing"], "there is no module to run named 'missing'"),
        (["-m", "missing.inner"], "there is no module to run named 'missing.inner'"),
        (["-m", "email"], "there is no module to run named 'email'"),
    ],
)
def test_a_missing_program_gives_one_line(program, message):
    done = python(*RUN, *program, succeeds=False)
    assert (done.returncode, done.stderr) == (2, f"normswap: {message}\n")


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["python", sys.executable, "train.sh"], ids=["name", "path", "sh"])
def test_a_program_that_is_not_python_gives_one_line(name, tmp_path):
    (tmp_path / "train.sh").write_text("#!/bin/sh\npython train.py")
    env = {"PATH": os.path.dirname(sys.executable)}
    done = python(*RUN, name, "train.py", cwd=tmp_path, env=env, succeeds=False)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert done.stderr.startswith(f"normswap: {name!r} is not a Python script")
    assert done.stderr.endswith("as in `normswap run train.py`\n")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--recompute", "--no-fuse"], "cannot go with --no-fuse"),
        (["--kernel", "triton"], "needs Triton, which is not installed"),
        (["--kernel", "fast"], "invalid choice"),
    ],
)
def test_options_are_checked_before_the_program_starts(options, message, tmp_path):
    (script := tmp_path / "train.py").write_text("print('started')")
    without_triton = "import sys, runpy; sys.modules['triton'] = None; runpy.run_module('normswap')"
    done = python("-c", without_triton, "run", *options, script, succeeds=False)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


@pytest.mark.parametrize(
    ("ending", "lenient", "strict"),
    [("pass", 0, 1), ("sys.exit()", 0, 1), ("sys.exit(0)", 0, 1), ("sys.exit(3)", 3, 3)],
)
def test_strict_fails_if_nothing_was_patched(ending, lenient, strict, tmp_path):
    (script := tmp_path / "train.py").write_text(f"import sys; {ending}")
    assert python(*RUN, script, succeeds=not lenient).returncode == lenient
    done = python(*RUN, "--strict", script, succeeds=False)
    assert done.returncode == strict
    assert ("--strict, but nothing was patched" in done.stderr) == (strict == 1)


EXEC = "import os, sys; os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"
CHILD = "import subprocess, sys; subprocess.run([sys.executable, *sys.argv[1:]], check=True)"


@pytest.fixture
def replaced(tmp_path):
    """Runs a program that execs another Python, as `axolotl train` does its launcher."""
    (script := tmp_path / "command.py").write_text(EXEC)
    (temporary := tmp_path / "temporary").mkdir()

    def run(options, *arguments, **how):
        done = python(*RUN, *options, script, *arguments, env={"TMPDIR": str(temporary)}, **how)
        assert not list(temporary.glob("normswap-*"))
        return done

    return run


def test_after_an_exec_the_status_is_passed_on_and_strict_still_fails(replaced):
    done = replaced([], "-c", "raise SystemExit(3)", succeeds=False)
    assert (done.returncode, done.stderr.count("warning: nothing was patched")) == (3, 1)
    code = "import atexit; atexit.register(print, 'saved')"
    done = replaced(["--strict"], "-c", CHILD, "-c", code, succeeds=False)
    assert (done.returncode, done.stdout) == (1, "saved\n")
    assert done.stderr.count("--strict, but nothing was patched") == 1


@pytest.mark.exhaustive
def test_after_an_exec_strict_lets_python_close_the_programs_files(replaced, tmp_path):
    code = "import json; log = open('a', 'w'); json.log = open('b', 'w')"
    code += "; [file.write('done') for file in (log, json.log)]"
    done = replaced(["--strict"], "-c", code, cwd=tmp_path, succeeds=False)
    assert (done.returncode, [(tmp_path / name).read_text() for name in "ab"]) == (1, ["done"] * 2)


@pytest.mark.exhaustive
@pytest.mark.parametrize("stream", ["stdout", "stderr"])
@pytest.mark.parametrize("code", ["with open('log', 'w') as sys.{}: pass", "sys.{} = None"])
def test_a_program_may_close_its_streams(stream, code, tmp_path):
    (script := tmp_path / "train.py").write_text(f"import sys\n{code.format(stream)}")
    done = python(*RUN, script, cwd=tmp_path)
    assert (done.stdout, done.stderr.count("nothing was patched")) == ("", 1)


@pytest.mark.exhaustive
def test_a_program_may_close_the_descriptor_of_standard_error(tmp_path):
    (script := tmp_path / "train.py").write_text("import os; os.close(2)")
    assert python(*RUN, script, env={"PYTHONUNBUFFERED": None}).stderr == ""


@pytest.mark.sampled(2)
@pytest.mark.parametrize("launcher", [["-c", CHILD], []], ids=["in a child", "itself"])
def test_after_an_exec_the_report_is_printed(launcher, replaced, tmp_path):
    pytest.importorskip("accelerate")
    (script := tmp_path / "loop.py").write_text(
        ACCELERATE.replace("MODEL", NORM).replace("PREPARE", PREPARE)
    )
    done = replaced(["--strict", "--report", "--kernel", "triton"], *launcher, script)
    assert done.stderr.count("; 1 ran on Triton\nlayers") == 1


LATE = """
import concurrent.futures, threading, time, torch, accelerate
idle = concurrent.futures.ThreadPoolExecutor()
idle.submit(int)
prepare = accelerate.Accelerator(cpu=True).prepare

def train():
    time.sleep(0.2)
    prepare(torch.nn.LayerNorm(8), torch.nn.CrossEntropyLoss())
    prepare(torch.nn.Linear(2, 2))
    print("prepared")
threading.Thread(target=train).start()
"""


def test_strict_waits_for_threads_and_allows_further_modules_without_a_norm(tmp_path):
    pytest.importorskip("accelerate")
    (script := tmp_path / "loop.py").write_text(LATE)
    done = python(*RUN, "--strict", script)
    assert done.stdout == "prepared\n"
    assert done.stderr.count("normswap: ") == done.stderr.count("1 taken") == 1


ACCELERATE = """
import copy, torch
from accelerate import Accelerator
from torch import nn

class Inline(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        x = self.linear(x)
        return nn.functional.layer_norm(x, (8,))

accelerator = Accelerator()
original = MODEL.to(accelerator.device)
stock, x = copy.deepcopy(original), torch.randn(2, 8, device=accelerator.device)
model = PREPARE
accelerator.backward(model(x)[0, 0])
stock(x)[0, 0].backward()
torch.testing.assert_close(*[[p.grad for p in m.parameters()] for m in (original, stock)])

import normswap
found = normswap.report(original)
assert {entry.backend for entry in found.swapped + found.sites} == {"triton"}
print(found.summary)
"""
NORM = "nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8))"
PREPARE = "accelerator.prepare(torch.optim.SGD(original.parameters()), original)[1]"


@pytest.mark.parametrize(
    ("model", "prepare", "launcher"),
    [
        pytest.param(NORM, PREPARE, [], id="prepare"),
        pytest.param(
            "Inline()",
            "accelerator.prepare_model(model=original)",
            [],
            id="prepare_model and an inline norm",
            marks=pytest.mark.exhaustive,
        ),
        pytest.param(
            NORM,
            PREPARE,
            ["-m", "accelerate.commands.launch", "--num_processes", 1],
            id="accelerate launch",
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_a_loop_with_accelerate_runs_on_triton_and_matches_stock(
    model, prepare, launcher, tmp_path
):
    pytest.importorskip("accelerate")
    script = tmp_path / "loop.py"
    script.write_text(ACCELERATE.replace("MODEL", model).replace("PREPARE", prepare))
    done = python(*RUN, "--strict", "--kernel", "triton", *launcher, script)
    assert done.stderr.count(done.stdout.strip()) == 1


OWN_OPTIONS = """
import sys, datasets, torch, transformers, trl
import normswap

folder, output = sys.argv[1:]
data = datasets.Dataset.from_dict({"prompt": ["say:"], "chosen": ["yes"], "rejected": ["no"]})

def make(**options):
    load = transformers.AutoModelForCausalLM.from_pretrained
    arguments = trl.DPOConfig(output, use_cpu=True, report_to=[], **options)
    models = [load(folder, dtype=torch.bfloat16) for _ in range(2)]
    return trl.DPOTrainer(*models, args=arguments, train_dataset=data)

def outcome(trainer):
    margin = trainer.evaluate(data)["eval_rewards/margins"]
    reports = map(normswap.report, (trainer.model, trainer.ref_model))
    return margin, [{entry.backend for entry in report.swapped} for report in reports]

assert outcome(make(precompute_ref_log_probs=True)) == (0, [{"triton"}] * 2)
trainer = make()
assert not normswap.report(trainer).swapped
trainer.add_callback(normswap.NormSwap(kernel="pytorch"))
assert outcome(trainer) == (0, [{"pytorch"}] * 2)
"""


@pytest.mark.exhaustive
def test_precomputed_references_are_patched_and_a_trainers_own_callback_wins(tmp_path):
    pytest.importorskip("trl")
    (script := tmp_path / "dpo.py").write_text(OWN_OPTIONS)
    folder = save_model(tmp_path / "model")
    done = python(*RUN, "--strict", "--kernel", "triton", script, folder, tmp_path, env=ON_CPU)
    assert "nothing was patched" not in done.stderr


def test_a_child_process_keeps_its_own_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MINE = 7")
    (script := tmp_path / "parent.py").write_text(
        "import subprocess, sys\n"
        "code = 'import sitecustomize, sys; print(sitecustomize.MINE, \"torch\" in sys.modules)'\n"
        "subprocess.run([sys.executable, '-c', code])"
    )
    path = os.pathsep.join([str(tmp_path), *sys.path])
    assert python(*RUN, script, env={"PYTHONPATH": path}).stdout == "7 False\n"


@pytest.mark.exhaustive
def test_every_kind_of_trainer_runs_on_triton_and_matches_stock(tmp_path):
    pytest.importorskip("pytorch_lightning")
    folder, ids = save_model(tmp_path / "model"), torch.arange(3, 35).view(4, 8)
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder)(ids, labels=ids).loss.item()
    done = python(*RUN, "--kernel", "triton", "tests/cli/trainers_program.py", folder, tmp_path)
    results = json.loads(done.stdout.splitlines()[-1])
    assert len(results) == 5
    for name, result in results.items():
        assert result == {"loss": pytest.approx(stock, rel=1e-4), "backends": ["triton"]}, name
    assert " norms: 5 taken, 0 left" in done.stderr


@pytest.mark.exhaustive
def test_trls_command_line_and_its_reference_model(tmp_path):
    """`trl dpo` trains in a child process."""
    pytest.importorskip("trl")
    (data := tmp_path / "data").mkdir()
    (data / "train.jsonl").write_text('{"prompt": "say:", "chosen": "yes", "rejected": "no"}')
    options = {
        "model_name_or_path": save_model(tmp_path / "model"),
        "dataset_name": data,
        "output_dir": tmp_path / "output",
        "max_steps": 1,
        "bf16": False,
        "use_cpu": True,
        "report_to": "none",
    }
    arguments = [part for name, value in options.items() for part in (f"--{name}", value)]
    env = {**ON_CPU, "HF_HOME": str(tmp_path / "cache")}
    done = python(*RUN, "--kernel", "triton", "-m", "trl.cli.main", "dpo", *arguments, env=env)
    summaries = [line for line in done.stderr.splitlines() if "normswap: norms:" in line]
    assert [line.endswith("; 5 ran on Triton (2 models)") for line in summaries] == [True]


RANKS = """
import torch
from lightning.fabric import Fabric

fabric = Fabric(accelerator="cpu", devices=2)
fabric.launch()
model = torch.nn.LayerNorm(8)
wrapped, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters()))
fabric.backward(wrapped(torch.randn(2, 8)).sum())
optimizer.step()

import normswap
assert normswap.report(model).swapped[0].backend == "triton"
"""


@pytest.mark.exhaustive
def test_under_torchrun_every_rank_is_patched_and_one_speaks(tmp_path):
    (script := tmp_path / "ranks.py").write_text(RANKS)
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--standalone"]
    torchrun += ["--local-addr", "127.0.0.1"]
    done = python(*torchrun, *RUN, "--kernel", "triton", script, env=ON_CPU)
    assert done.stderr.count("normswap: ") == done.stderr.count("1 ran on Triton") == 1


@pytest.mark.parametrize(
    ("flags", "value"), [([], None), (["--replay"], True), (["--no-replay"], False)]
)
def test_replay_reaches_the_program_as_it_was_given(flags, value, tmp_path, monkeypatch):
    from normswap.cli import main, run

    given = {}
    monkeypatch.setattr(run, "_turn_on", lambda options, ending: given.update(options))
    monkeypatch.setattr(sys, "argv", sys.argv)
    assert main(["run", *flags, str(tmp_path / "missing.py")]) == 2
    assert given["replay"] is value


LOOP = """
import torch
from accelerate import Accelerator

accelerator = Accelerator()
model = accelerator.prepare(torch.nn.Sequential(torch.nn.LayerNorm(8)))
for step in range(1, 6):
    x = torch.randn(2, 8, device=accelerator.device)
    accelerator.backward(model(x[:0] if step == 4 else x).sum())
"""


def test_report_prints_the_table_of_a_late_step(tmp_path):
    pytest.importorskip("accelerate")
    (script := tmp_path / "loop.py").write_text(LOOP)
    printed = python(*RUN, "--report", "--kernel", "triton", script).stderr
    summary, header, row = printed[printed.index("normswap: ") :].splitlines()[:3]
    assert summary.endswith("; 0 ran on Triton")
    assert header.startswith("layers") and row.endswith("pytorch  a tensor holds no data")


@pytest.mark.exhaustive
def test_strict_counts_what_a_nested_run_has_patched(tmp_path):
    pytest.importorskip("accelerate")
    (launcher := tmp_path / "launcher.py").write_text(CHILD)
    (script := tmp_path / "loop.py").write_text(LATE)
    done = python(*RUN, "--strict", launcher, *RUN, "--strict", script)
    assert done.stderr.count("since no call was seen") == 2


MODELS = """
import sys, datasets, transformers, trl
from tests.models import build

rows = [{"input_ids": [3, 4, 5], "labels": [3, 4, 5]}] * 2
options = {"max_steps": 1, "bf16": False, "use_cpu": True, "save_strategy": "no"}
arguments = transformers.TrainingArguments("out", **options)
evaluated = transformers.Trainer(build("qwen3", "cpu"), arguments)
evaluated.evaluate(rows)
rebuilt = transformers.Trainer(None, arguments, None, rows, model_init=lambda: build("gpt2", "cpu"))
rebuilt.train()
pairs = datasets.Dataset.from_list([{"prompt": "a", "chosen": " b", "rejected": " c"}] * 2)
trl.DPOTrainer(sys.argv[1], args=trl.DPOConfig("out", **options), train_dataset=pairs).train()
"""


@pytest.mark.exhaustive
def test_the_reports_are_true_of_evaluated_discarded_and_reference_models(tmp_path):
    pytest.importorskip("trl")
    (script := tmp_path / "train.py").write_text(MODELS)
    folder = save_model(tmp_path / "model")
    printed = python(*RUN, "--report", script, folder, cwd=tmp_path, env=ON_CPU).stderr
    assert printed.count(" norms: 0 taken, ") == printed.count(" norms: ") >= 3
    assert " norms: 0 taken, 9 left" in printed
    assert printed.count("in eval mode: ") == 1  # The model that was only evaluated.
