"""The Lightning recipe and the chat recipe."""

import gzip
import json
import shutil

import pytest
import torch
import transformers
from torch.optim.optimizer import register_optimizer_step_post_hook

from recipes import finetune_lm
from tests.folders import CHAT_TEMPLATE, offline, tokenizer  # noqa: F401
from tests.recipes.runs import assert_ran_on_triton, assert_same_losses, run, source, write_lines
from tests.support import DEVICE, ON_CPU, python

WORDS = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]


def chat(*turns):
    roles = ["user", "assistant"] * len(turns)
    return [{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=False)]


@pytest.fixture
def finetune_chat():
    for package in ("trl", "datasets", "peft"):
        pytest.importorskip(package)
    from recipes import finetune_chat

    return finetune_chat


@pytest.fixture(params=["finetune_lm", "finetune_chat"])
def recipe(request):
    return finetune_lm if request.param == "finetune_lm" else request.getfixturevalue(request.param)


@pytest.fixture
def small(language_model, tmp_path, offline):  # noqa: F811
    """Arguments for either recipe."""
    rows = [{"text": f"say {word}. " * 3, "messages": chat(word, "yes")} for word in WORDS]
    data = write_lines(tmp_path / "data.jsonl", rows)
    options = ["--length", 16, "--batch-size", 2, "--learning-rate", 0.003]
    return ["--model", language_model, "--data", data, *options]


@pytest.mark.usefixtures("on_triton")
def test_it_learns_as_stock_does_and_saves_a_stock_model(recipe, small, tmp_path, capsys):
    stock = run(recipe, *small, "--steps", 3, "--stock", output=tmp_path / "stock")
    ours = run(recipe, *small, "--steps", 3, output=tmp_path / "ours")
    assert_ran_on_triton(capsys.readouterr().out)
    assert_same_losses(ours, stock)
    assert len(ours["losses"]) == 3
    assert ours["validation_loss_after"] < ours["validation_loss_before"]
    assert min(ours["tokens_per_second"], ours["peak_gib"]) > 0
    auto = transformers.AutoModelForCausalLM
    assert not any(auto.from_pretrained(tmp_path / "ours", output_loading_info=True)[1].values())


def test_a_killed_run_resumes_from_its_last_whole_checkpoint(recipe, small, tmp_path):
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    arguments = [*small, "--steps", 5, "--save-every", 2, "--accumulate", 2]
    steps = []

    def count_and_copy(*_):
        """The folder in the middle of the fourth step is what SIGKILL would leave of it."""
        steps.append(None)
        if len(steps) == 4:
            shutil.copytree(whole, killed)

    with register_optimizer_step_post_hook(count_and_copy):
        expected = run(recipe, *arguments, output=whole)
    (last,) = killed.glob("checkpoint-2*")
    cut_short = killed / last.name.replace("2", "4")
    if last.is_dir():
        shutil.copytree(last, cut_short)
        (cut_short / "trainer_state.json").write_text("{")
    else:
        cut_short.write_bytes(last.read_bytes()[:1000])

    with pytest.raises(SystemExit, match="unfinished run; pass --resume"):
        run(recipe, *arguments, output=killed)
    with pytest.raises(SystemExit, match="has batch_size=2"):
        run(recipe, *arguments, "--resume", "--batch-size", 3, output=killed)
    with register_optimizer_step_post_hook(count_and_copy):
        resumed = run(recipe, *arguments, "--resume", output=killed)
    assert len(steps) == 5 + 3
    assert_same_losses(resumed, expected)


@pytest.mark.exhaustive
def test_a_finished_run_goes_on_only_with_more_steps(recipe, small, tmp_path):
    arguments = [*small, "--save-every", 2, "--steps"]
    first = run(recipe, *arguments, 2, output=tmp_path)["losses"]
    if recipe is finetune_lm:
        assert run(recipe, *arguments, 2, "--resume", output=tmp_path)["losses"] == first
    else:
        with pytest.raises(SystemExit, match="checkpoint-2 holds the finished model"):
            run(recipe, *arguments, 2, "--resume", output=tmp_path)
    longer = run(recipe, *arguments, 3, "--resume", output=tmp_path)["losses"]
    assert (longer[:2], len(longer)) == (first, 3)


def test_a_run_overwrites_only_a_finished_run_of_its_kind(recipe, small, tmp_path):
    assert recipe.parse_options([]).output != recipe.parse_options(["--stock"]).output
    first = run(recipe, *small, "--steps", 2, "--save-every", 1, output=tmp_path)
    with pytest.raises(SystemExit, match="holds a patched run"):
        run(recipe, *small, "--stock", output=tmp_path)
    assert json.loads((tmp_path / "metrics.json").read_text()) == first
    run(recipe, *small, "--steps", 1, "--save-every", 1, output=tmp_path)
    assert [path.stem for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-1"]


def test_bad_arguments_are_named_before_training(recipe, small, tmp_path):
    (file := tmp_path / "file").touch()
    for arguments, output, message in [
        ([], file, "cannot write to the folder .*File exists"),
        ([], file / "inside", "cannot write to the folder .*Not a directory"),
        (["--resume"], tmp_path, "no checkpoint to resume from"),
        (["--model", "no/such-model"], tmp_path, "cannot load no/such-model"),
        (["--data", tmp_path / "missing"], tmp_path, "cannot read .*No such file"),
        (["--length", 1000 if recipe is finetune_lm else 2], tmp_path, "--length"),
    ]:
        with pytest.raises(SystemExit, match=message):
            run(recipe, *small, *arguments, output=output)


def test_accumulated_batches_train_as_one_large_batch(small, tmp_path):
    large = run(finetune_lm, *small, "--steps", 3, "--batch-size", 4, output=tmp_path)
    accumulated = run(finetune_lm, *small, "--steps", 3, "--accumulate", 2, output=tmp_path)
    assert_same_losses(accumulated, large)


def test_warm_up_and_clipping_reach_the_optimizer(small, tmp_path):
    rates, norms = [], []

    def look(optimizer, *_):
        (group,) = optimizer.param_groups
        rates.append(group["lr"])
        norms.append(torch.nn.utils.get_total_norm([p.grad for p in group["params"]]).item())

    with register_optimizer_step_post_hook(look):
        run(finetune_lm, *small, "--steps", 4, "--warmup", 2, "--clip", 0.01, output=tmp_path)
    assert rates == pytest.approx([0.001, 0.002, 0.003, 0.003])
    assert norms == pytest.approx([0.01] * 4, rel=1e-4)


@pytest.mark.exhaustive
def test_lora_on_two_ranks(small, tmp_path):
    pytest.importorskip("peft")
    options = ["--steps", 3, "--lora", "--devices", 2, "--strategy", "ddp", "--output", tmp_path]
    printed = python("recipes/finetune_lm.py", *small, *options, env=ON_CPU).stdout
    assert "normswap: norms: " in printed and "  skipped  " not in printed
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["validation_loss_after"] < metrics["validation_loss_before"]
    auto = transformers.AutoModelForCausalLM
    assert not any(auto.from_pretrained(tmp_path, output_loading_info=True)[1].values())


@pytest.mark.parametrize(
    ("saved", "given"), [("utf-8", ()), ("utf-8-sig", ()), ("utf-16", ("--encoding", "utf-16"))]
)
def test_json_lines_as_people_save_them(saved, given, tmp_path):
    content = '{"text": "é\u2028a"}\r\n\r\n{"text": "b"}'.encode(saved)
    (path := tmp_path / "data.jsonl").write_bytes(content)
    assert finetune_lm.read_documents(source(path, *given, field="text")) == ["é\u2028a", "b"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("empty.txt", b" \n", "is empty"),
        ("latin.txt", b"caf\xe9", "position 3.*--encoding"),
        ("wide.txt", "cafe".encode("utf-16-le"), "null bytes.*--encoding"),
        ("data.jsonl", b'{"text": "a"}\n{"body": "b"}', 'line 2: expected .* "text"'),
        ("data.jsonl", b'{"text": "a"}\n{"text": ', "line 2: .*one JSON object a line"),
        ("data.csv", b"id,body\n1,a", "no header with a column 'text'; it starts with 'id,body'"),
        ("data.csv", b"id,text\n1,a\nb", 'line 3: expected a string "text"'),
    ],
)
def test_a_bad_text_file_is_named(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        finetune_lm.read_documents(source(tmp_path / name, field="text"))


def test_only_the_chosen_column_of_a_csv_file_is_learned(tmp_path):
    (path := tmp_path / "data.csv").write_text('id,Body\n1,"a, ""b""\nc"\n2,  d\n')
    assert finetune_lm.read_documents(source(path, field="Body")) == ['a, "b"\nc', "  d"]


@pytest.mark.parametrize("name", ["notes.txt", "notes.md", "notes", "notes.txt.gz"])
def test_a_text_file_is_one_document(name, tmp_path):
    with (gzip.open if name.endswith(".gz") else open)(tmp_path / name, "wt") as file:
        file.write("[a]\n\ntext,b\n")
    assert finetune_lm.read_documents(source(tmp_path / name, field="text")) == ["[a]\n\ntext,b\n"]


@pytest.mark.exhaustive
def test_checkpointing_keeps_the_losses(recipe, small, tmp_path, capsys):
    options = [*small, "--steps", 4, "--checkpointing"]
    stock = run(recipe, *options, "--stock", output=tmp_path / "stock")
    ours = run(recipe, *options, output=tmp_path / "ours")
    assert ("blocks to replay" in capsys.readouterr().out) == (DEVICE == "cuda")
    assert_same_losses(ours, stock)


def test_units_totals_and_empty_rows_are_no_documents(tmp_path, capsys):
    (path := tmp_path / "data.csv").write_text("text,size\n-,[kB]\na,1\n,2\nb,3\nTotal,6\n")
    assert finetune_lm.read_documents(source(path, field="text")) == ["a", "b"]
    assert capsys.readouterr().out.count("1 row is left out") == 3


def test_qlora_learns_as_stock_does(finetune_chat, small, tmp_path, monkeypatch, capsys):
    bnb = pytest.importorskip("bitsandbytes")
    models, load = [], finetune_chat.load_model
    monkeypatch.setattr(
        finetune_chat, "load_model", lambda *a: models.append(load(*a)) or models[-1]
    )
    options = [*small, "--steps", 3, "--4bit"]
    stock = run(finetune_chat, *options, "--stock", output=tmp_path / "stock")
    ours = run(finetune_chat, *options, output=tmp_path / "ours")
    assert sum(isinstance(m, bnb.nn.Linear4bit) for m in models[-1].modules()) == 7
    assert_same_losses(ours, stock)
    assert ours["validation_loss_after"] < ours["validation_loss_before"]
    assert (tmp_path / "ours" / "adapter_model.safetensors").is_file()
    with pytest.raises(SystemExit):
        finetune_chat.parse_options(["--4bit", "--full"])
    assert "cannot go with --full" in capsys.readouterr().err
