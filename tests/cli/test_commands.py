import argparse
import json

import pytest
import torch

from normswap.cli import bench, main
from normswap.runtime import autograd as ops
from tests.models import build
from tests.support import DEVICE, python


@pytest.fixture
def folder(tmp_path):
    build("qwen3").config.save_pretrained(tmp_path)
    return str(tmp_path)


def test_inspect_needs_only_a_config(folder, capsys):
    assert main(["inspect", folder]) == 0
    assert "9 norms swapped, 0 skipped, 2 take over" in capsys.readouterr().out


def test_verify_checks_each_distinct_norm(folder):
    done = python(
        "-m", "normswap", "inspect", folder, "--verify", "--json", env={"TRITON_INTERPRET": None}
    )
    result = json.loads(done.stdout)
    assert (len(result["swapped"]), result["skipped"]) == (9, [])
    assert [check["passed"] for check in result["verified"]] == [True] * 4


def test_verify_fails_on_a_mismatch(folder, capsys, monkeypatch):
    run = ops.run
    monkeypatch.setattr(ops, "run", lambda *a: [r if r is None else 1.1 * r for r in run(*a)])
    assert main(["inspect", folder, "--verify"]) == 1
    assert "MISMATCH" in capsys.readouterr().out


@pytest.mark.parametrize("command", ["inspect", "bench"])
@pytest.mark.parametrize(
    "config", [None, "{", '{"model_type": "nothing"}', '{"model_type": "bert", "hidden_size": "x"}']
)
def test_a_bad_model_gives_one_line(command, config, tmp_path, capsys):
    if config:
        (tmp_path / "config.json").write_text(config)
    assert main([command, str(tmp_path if config else tmp_path / "missing")]) == 2
    assert capsys.readouterr().err.splitlines()[-1].startswith("normswap: cannot ")


def test_remote_code_runs_only_when_trusted(tmp_path):
    auto_map = {"AutoConfig": "code.Config", "AutoModel": "code.Model"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": auto_map}))
    (tmp_path / "code.py").write_text(f"""
import pathlib, torch, transformers
pathlib.Path({str(tmp_path / "ran")!r}).touch()

class Config(transformers.PretrainedConfig):
    model_type = "own"

class Model(transformers.PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.norm = torch.nn.RMSNorm(8)
""")
    command, env = (
        ["-m", "normswap", "inspect", tmp_path],
        {"HF_MODULES_CACHE": str(tmp_path / "cache")},
    )
    assert "--trust-remote-code" in python(*command, env=env, succeeds=False).stderr
    assert not (tmp_path / "ran").exists()
    assert "1 norms swapped" in python(*command, "--trust-remote-code", env=env).stdout


def test_bench_times_a_step_or_says_that_there_is_no_gpu(folder, capsys):
    status = main(["bench", folder, "--length", "16", "--rounds", "2", "--json"])
    captured = capsys.readouterr()
    if DEVICE == "cpu":
        assert (status, "there is no GPU" in captured.err) == (2, True)
    else:
        assert set(json.loads(captured.out)["peak_gib"]) == {"stock", "patched", "ceiling"}


@pytest.mark.parametrize("family", ["llama", "bert", "t5", "vit", "whisper"])
def test_bench_makes_up_inputs_and_says_when_patching_does_not_help(family):
    options = argparse.Namespace(
        model=family, batch_size=2, length=8, precision="32-true", compile=False, rounds=1
    )
    result = bench.measure(build(family), options)
    assert result["loss_difference"] < 1e-4
    assert torch.tensor(list(result["milliseconds"].values())).gt(0).all()
    assert "does not help" in bench.render({**result, "helps": False})
    assert ("length 8" in bench.render(result)) == (family != "vit")
