import json
import re

import pytest
import torch

from recipes import finetune_lm, train_ranker
from tests.support import ON_CPU, python

SMALL_LM = ["--model", "distilbert/distilgpt2", "--length", "32", "--batch-size", "2"]


@pytest.mark.hub
@pytest.mark.parametrize("options", [[], ["--lora", "--devices", "2", "--strategy", "ddp"]])
def test_finetuning_lowers_the_loss_and_saves_a_stock_model(options, tmp_path):
    arguments = [*SMALL_LM, "--steps", "4", "--output", tmp_path, *options]
    output = python("recipes/finetune_lm.py", *arguments, env=ON_CPU if options else None).stdout
    assert "13 norms swapped, 0 skipped" in output
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["validation_loss_after"] < metrics["validation_loss_before"]
    code = (
        "import sys, transformers; sys.modules['normswap'] = None; auto = transformers.AutoModelForCausalLM;"
        "print(any(auto.from_pretrained(sys.argv[1], output_loading_info=True)[1].values()))"
    )
    assert python("-c", code, tmp_path).stdout == "False\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_lines_as_people_save_them(encoding, tmp_path):
    (path := tmp_path / "data.jsonl").write_bytes(
        '{"text": "é\u2028a"}\r\n\r\n{"text": "b"}'.encode(encoding)
    )
    assert finetune_lm.read_documents(path, "text") == ["é\u2028a", "b"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("missing.txt", None, "cannot read"),
        ("empty.txt", b" \n", "is empty"),
        ("latin.txt", b"caf\xe9", "not UTF-8"),
        ("data.jsonl", b'{"text": "a"}\n{"body": "b"}', 'line 2: expected .* "text"'),
    ],
)
def test_a_bad_data_file_is_named(name, content, message, tmp_path):
    if content:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        finetune_lm.read_documents(tmp_path / name, "text")


@pytest.mark.hub
@pytest.mark.parametrize(("recipe", "steps"), [("classify_text", 12), ("classify_images", 8)])
def test_a_classifier_learns(recipe, steps, tmp_path):
    output = python(f"recipes/{recipe}.py", "--steps", steps, "--output", tmp_path).stdout
    before, after = map(float, re.search(r"accuracy: (\S+) before, (\S+) after", output).groups())
    assert after > before
    assert " 0 skipped" in output


@pytest.mark.hub
def test_the_quantised_mlp_is_close():
    errors = re.findall(r"against fp32 ([\d.]+)", python("recipes/quantize_mlp.py").stdout)
    assert len(errors) == 3
    assert max(map(float, errors)) < 0.1


def test_the_ranker_learns_alike_on_both_paths():
    output = python("recipes/train_ranker.py", "--steps", "20", "--kernel", "triton").stdout
    (first, ours), (second, theirs) = re.findall(r"ran on (\w+): AUC (\S+)", output)
    assert (first, second) == ("triton", "pytorch")
    assert float(ours) > 0.65
    assert abs(float(ours) - float(theirs)) < 0.02


ROWS = [["city", "price", "Clicked"]] + [
    [f"zürich {n % 3}", f"{n}.5", str(n % 2)] for n in range(20)
]


def saved(separator=",", newline="\n", encoding="utf-8", prefix="", decimal="."):
    lines = [separator.join(row).replace(".", decimal) for row in ROWS]
    return (prefix + newline.join(lines)).encode(encoding)


@pytest.mark.parametrize(
    "content",
    [
        saved(";", decimal=","),
        saved("\t", encoding="utf-16"),
        saved(" | "),
        saved(encoding="utf-8-sig", newline="\r\n"),
        saved(encoding="cp1252"),
        saved(newline="\n\n,,\n"),
        saved(prefix="Clicks in May\n\n"),
    ],
)
def test_a_csv_as_people_save_it(content, tmp_path):
    (path := tmp_path / "clicks.csv").write_bytes(content)
    features, clicks = train_ranker.encode(train_ranker.read_csv(path, "clicked"), "clicked")
    assert clicks.tolist() == [0, 1] * 10
    assert torch.equal(features[:, 0], torch.arange(20) % 3)
    assert features[:, 1].unique_consecutive().tolist() == list(range(16))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no header"),
        (b"a,clicked\n1,maybe", "line 2: .*maybe"),
        (b"a,clicked\n1,0,7", "line 2: 3 cells"),
    ],
)
def test_a_bad_csv_is_named(content, message, tmp_path):
    (path := tmp_path / "clicks.csv").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        train_ranker.encode(train_ranker.read_csv(path, "clicked"), "clicked")


def test_numbers_that_cannot_be_read_are_pointed_out(tmp_path, capsys):
    (path := tmp_path / "clicks.csv").write_bytes(saved(";").replace(b"19.5", b"1,219.5"))
    train_ranker.encode(train_ranker.read_csv(path, "clicked"), "clicked")
    assert "price is read as categories; line 21 has '1,219.5'" in capsys.readouterr().out
