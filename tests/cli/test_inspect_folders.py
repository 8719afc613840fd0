"""`normswap inspect` on the folders of diffusers and PEFT, which hold no weights here."""

import json
import shutil
import sys

import pytest

from normswap.cli import main
from tests.folders import offline, save_pipeline  # noqa: F401
from tests.models import build

pytestmark = pytest.mark.usefixtures("offline")


def inspect(folder, capsys, *flags):
    assert main(["inspect", str(folder), "--json", *flags]) == 0
    return json.loads(capsys.readouterr().out)


def error(folder, capsys, command="inspect"):
    assert main([command, str(folder)]) == 2
    return capsys.readouterr().err.splitlines()[-1]


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(scope="module")
def saved_pipeline(tmp_path_factory):
    pytest.importorskip("diffusers")
    save_pipeline(folder := tmp_path_factory.mktemp("pipeline"))
    return folder


@pytest.fixture
def pipeline(saved_pipeline, tmp_path):
    without_weights = shutil.ignore_patterns("*.safetensors")
    return shutil.copytree(saved_pipeline, tmp_path / "pipeline", ignore=without_weights)


@pytest.fixture
def adapter(tmp_path):
    peft = pytest.importorskip("peft")
    build("qwen3").config.save_pretrained(tmp_path / "base")
    peft.LoraConfig(
        base_model_name_or_path=str(tmp_path / "base"),
        task_type="CAUSAL_LM",
        target_modules=["q_proj", "up_proj"],
        init_lora_weights="pissa",
    ).save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter"


def test_a_pipeline_shows_each_of_its_models(pipeline, capsys):
    whole = inspect(pipeline, capsys)
    assert whole["skipped"] == []
    assert [entry["name"] for entry in whole["swapped"]] == [
        f"{part}.{entry['name']}"
        for part in ("text_encoder", "unet", "vae")
        for entry in inspect(pipeline / part, capsys)["swapped"]
    ]
    assert {entry["computes"] for entry in whole["swapped"]} == {"LayerNorm", "GroupNorm"}


def test_verify_checks_group_norm_and_says_what_it_does_not_check(pipeline, capsys):
    result = inspect(pipeline / "vae", capsys, "--verify")
    assert ("GroupNorm", True) in {(row["computes"], row["passed"]) for row in result["verified"]}
    assert "activation after a norm" in {row["computes"] for row in result["unchecked"]}
    covered = {row["computes"] for row in result["verified"] + result["unchecked"]}
    assert covered >= {site["computes"] for site in result["sites"] if not site["reason"]}


def test_verify_checks_a_modulation(tmp_path, capsys):
    diffusers = pytest.importorskip("diffusers")
    diffusers.DiTTransformer2DModel(2, 16, num_layers=1, sample_size=4).save_config(tmp_path)
    checks = inspect(tmp_path, capsys, "--verify")["verified"]
    assert {row["passed"] for row in checks if row["computes"] == "modulation"} == {True}


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda p: shutil.rmtree(p / "unet"), "unet' is missing"),
        (lambda p: (p / "vae" / "config.json").unlink(), "vae': the folder has no config.json"),
        (lambda p: (p / "model_index.json").write_text("[]"), "holds no JSON object"),
        (lambda p: (p / "model_index.json").write_text("{}"), "names no model"),
        (lambda p: edit(p / "vae" / "config.json", _class_name="Later"), "no model class named"),
        (lambda p: edit(p / "vae" / "config.json", norm_num_groups=3), "divisible by num_groups"),
    ],
)
def test_a_damaged_pipeline_names_the_cause(damage, cause, pipeline, capsys):
    damage(pipeline)
    assert cause in error(pipeline, capsys)


def test_a_folder_that_is_no_model_says_what_it_lacks(pipeline, capsys):
    expected = "has no config.json, model_index.json or adapter_config.json"
    assert expected in error(pipeline / "scheduler", capsys)


def test_an_adapter_shows_its_base_model_with_the_adapters(adapter, capsys):
    result = inspect(adapter, capsys)
    assert (len(result["swapped"]), result["skipped"]) == (9, [])
    adapted = [site["name"] for site in result["sites"] if site["computes"].startswith("LoRA")]
    assert [name.rpartition(".")[2] for name in adapted] == ["q_proj", "up_proj"] * 2


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "/no/such/folder"}, "base model of the adapter"),
        ({"target_modules": ["nothing"]}, "nothing"),
    ],
)
def test_a_damaged_adapter_names_the_cause(changes, cause, adapter, capsys):
    edit(adapter / "adapter_config.json", **changes)
    assert cause in error(adapter, capsys)


@pytest.mark.parametrize(("package", "kind"), [("diffusers", "pipeline"), ("peft", "adapter")])
def test_a_missing_package_is_named(package, kind, request, capsys, monkeypatch):
    folder = request.getfixturevalue(kind)
    monkeypatch.setitem(sys.modules, package, None)
    assert f"pip install {package}" in error(folder, capsys)


@pytest.mark.parametrize(("kind", "cause"), [("pipeline", "diffusers"), ("adapter", "--lora")])
def test_bench_says_that_it_takes_neither(kind, cause, request, capsys):
    assert cause in error(request.getfixturevalue(kind), capsys, "bench")
