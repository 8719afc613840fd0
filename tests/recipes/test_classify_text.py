import re

import pytest

from recipes import classify_text
from tests.folders import offline, save_model  # noqa: F401
from tests.recipes.runs import source, write_lines

pytestmark = pytest.mark.usefixtures("offline")


def test_the_classifier_learns_and_prints_its_classes(tmp_path, capsys):
    rows = [{"text": "ab"[n % 2] * (3 + n % 5), "label": n % 2} for n in range(40)]
    model, data = save_model(tmp_path / "bert", "bert"), write_lines(tmp_path / "data", rows)
    classify_text.main(["--model", model, "--data", str(data), "--output", str(tmp_path / "out")])
    printed = capsys.readouterr().out
    assert "40 examples in 2 classes: {'0': 20, '1': 20}" in printed
    assert "0 texts are cut at 64 tokens" in printed
    before, after = map(float, re.search(r"accuracy: (\S+) before, (\S+) after", printed).groups())
    assert after > before
    assert " norms: " in printed and "  skipped  " not in printed
    assert "eval mode" not in printed


def test_spellings_of_one_label_are_one_class(tmp_path):
    rows = [{"text": "a", "label": label} for label in (1, 1.0, "1 ", "1.0", 10, 1.5)]
    examples = classify_text.read_examples(source(write_lines(tmp_path / "data", rows)))
    assert [label for _, label in examples] == ["1", "1", "1", "1", "10", "1.5"]


def test_a_csv_file_keeps_its_texts_and_labels_as_written(tmp_path):
    (path := tmp_path / "data.csv").write_text("Label;Text\n" + "007;NA\n7;None\n" * 3)
    assert classify_text.read_examples(source(path)) == [("NA", "007"), ("None", "7")] * 3


@pytest.mark.parametrize("label", [None, " ", float("nan"), [1]])
def test_a_missing_label_is_named(label, tmp_path):
    rows = [{"text": "a", "label": 1}, {"text": "b", "label": label}]
    with pytest.raises(SystemExit, match="line 2: the label must be a name or a number"):
        classify_text.read_examples(source(write_lines(tmp_path / "data", rows)))


def test_bad_arguments_are_named_before_training(tmp_path):
    with pytest.raises(SystemExit, match="cannot load no/such-model"):
        classify_text.main(["--model", "no/such-model", "--output", str(tmp_path)])
    (tmp_path / "file").touch()
    with pytest.raises(SystemExit, match="cannot write to the folder"):
        classify_text.main(["--output", str(tmp_path / "file")])


TABLE = "good,pos\nbad,neg\n" * 3


@pytest.mark.parametrize(
    ("rows", "note"),
    [
        (f",-\n{TABLE}", "1 row is left out for holding units, not data: .*line 2"),
        (f"(words),[class]\n{TABLE}", "holding units, not data: .*line 2"),
        (f"{TABLE}Total,3\nAverage:,0.5", "2 rows are left out for holding totals.*line 8; .*line 9"),
        (f"{TABLE} ,pos", 'for an empty "text": .*line 8'),
    ],
)  # fmt: skip
def test_a_row_that_is_no_example_is_left_out_aloud(rows, note, tmp_path, capsys):
    (path := tmp_path / "data.csv").write_text(f"text,label\n{rows}")
    assert classify_text.read_examples(source(path)) == [("good", "pos"), ("bad", "neg")] * 3
    assert re.search(note, capsys.readouterr().out)


@pytest.mark.parametrize(
    ("label", "cause"),
    [("NA", "stands for a missing"), ("#N/A", "stands for a missing"), ("Pos.", "is 'pos' in")],
)
def test_a_label_that_is_no_class_stops_the_run(label, cause, tmp_path):
    (path := tmp_path / "data.csv").write_text(f"text,label\n{TABLE}fine,{label}")
    with pytest.raises(SystemExit, match=f"line 8: the label '{label}' {cause}"):
        classify_text.read_examples(source(path))


def test_a_class_of_one_row_is_kept_and_pointed_out(tmp_path, capsys):
    (path := tmp_path / "data.csv").write_text(f"text,label\n{TABLE}Total,none")
    assert classify_text.read_examples(source(path))[-1] == ("Total", "none")
    assert "line 8: no other row has the label 'none'" in capsys.readouterr().out
