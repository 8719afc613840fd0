import json

import pytest

import normswap
from normswap.cli import main
from normswap.runtime.autograd import Plan
from normswap.spec import Results
from tests.folders import offline  # noqa: F401
from tests.models import build
from tests.support import python

pytestmark = pytest.mark.usefixtures("offline")


@pytest.fixture
def folder(tmp_path):
    build("qwen3").config.save_pretrained(tmp_path)
    return str(tmp_path)


def test_inspect_needs_only_a_config(folder, capsys):
    assert main(["inspect", folder]) == 0
    assert "norms: 9 taken, 0 left; residual adds: 2 taken" in capsys.readouterr().out


def test_inspect_lists_the_sites(folder, capsys):
    assert main(["inspect", folder, "--json"]) == 0
    sites = json.loads(capsys.readouterr().out)["sites"]
    assert [(site["computes"], site["reason"]) for site in sites] == [
        ("rotary embedding", ""),
        ("gated activation", ""),
    ] * 2


def test_verify_checks_each_distinct_norm_and_site(folder):
    done = python(
        "-m", "normswap", "inspect", folder, "--verify", "--json", env={"TRITON_INTERPRET": None}
    )
    result = json.loads(done.stdout)
    assert (len(result["swapped"]), result["skipped"], result["unchecked"]) == (9, [], [])
    assert [(check["computes"], check["passed"]) for check in result["verified"]] == [
        (computes, True)
        for computes in ("RMSNorm", "RMSNorm", "rotary embedding", "gated activation")
        for _ in ("bfloat16", "float16")
    ]


@pytest.mark.parametrize("wrong", ["outputs", "gradients"])
def test_verify_fails_on_a_mismatch(wrong, folder, capsys, monkeypatch):
    def spoil(tensor):
        if wrong == "outputs":
            return tensor + 0.1 * tensor.detach()
        return tensor + 0.1 * (tensor - tensor.detach())

    def run(plan, operands, run=Plan.run):
        results = run(plan, operands)
        if isinstance(results, Results):
            return results._replace(y=spoil(results.y))
        return tuple(map(spoil, results))

    monkeypatch.setattr(Plan, "run", run)
    assert main(["inspect", folder, "--verify"]) == 1
    checks = capsys.readouterr().out.partition("(the original's):\n")[2].splitlines()
    assert [line.split()[0] for line in checks] == ["MISMATCH"] * 8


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
    assert "norms: 1 taken" in python(*command, "--trust-remote-code", env=env).stdout


@pytest.mark.parametrize(
    "name", ["./nope", "../nope", "/no/pe", "runs/first/last", "nope/", "~/nope"]
)
def test_a_path_that_does_not_exist_is_called_so(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["inspect", name]) == 2
    message = f"normswap: cannot read a config from {name!r}: there is no such folder.\n"
    assert capsys.readouterr().err == message


def test_the_version_is_printed_without_loading_pytorch():
    done = python("-X", "importtime", "-m", "normswap", "--version")
    assert done.stdout == f"normswap {normswap.__version__}\n"
    assert "torch" not in done.stderr
