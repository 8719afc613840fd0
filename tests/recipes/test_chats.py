"""What the chat recipe learns from each format, and what it refuses."""

import csv
import json
from pathlib import Path

import pytest
import tokenizers
import transformers

from tests.recipes.runs import source, write_lines

datasets = pytest.importorskip("datasets")
trl = pytest.importorskip("trl")

from recipes import finetune_chat  # noqa: E402
from recipes.helpers import chats  # noqa: E402


def message(role, content, **others):
    return {"role": role, "content": content, **others}


SYSTEM, HI, HELLO = (
    message("system", "Be brief."),
    message("user", "hi"),
    message("assistant", "42"),
)
WEATHER = {"name": "weather", "description": "Looks outside.", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": WEATHER}]
CALL = {"name": "weather", "arguments": '{"city": "Bern"}'}
CALLING = message("assistant", None, tool_calls=[{"id": "1", "type": "function", "function": CALL}])
WITH_TOOLS = {
    "messages": [HI, CALLING, message("tool", "rain", tool_call_id="1"), HELLO],
    "tools": TOOLS,
}


def bytewise(template):
    """A lossless tokenizer, with a real model's template from TRL's collection."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({c: n for n, c in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    text = (Path(trl.__file__).parent / "chat_templates" / f"{template}.jinja").read_text("utf-8")
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=text, **special
    )


def learned(path, tokenizer):
    """The whole text and the learned text of each sequence in the validation set."""
    found = finetune_chat.read_chats(source(path))
    return [
        (tokenizer.decode(row["input_ids"]), tokenizer.decode([n for n in row["labels"] if n >= 0]))
        for row in finetune_chat.to_datasets(found, tokenizer, 10_000)[1]
    ]


@pytest.fixture
def learn(tmp_path):
    def of(row, template="qwen2_5"):
        return learned(write_lines(tmp_path / "chats.jsonl", [row, row]), bytewise(template))

    return of


def shared(*turns):
    return [{"from": role, "value": value} for role, value in turns]


PARTS = [{"type": "text", "text": "h"}, {"type": "text", "text": "i"}]
FORMATS = {
    "messages": {"messages": [SYSTEM, HI, HELLO]},
    "developer, parts": {"messages": [{**SYSTEM, "role": "developer"}, message("user", PARTS), HELLO]},
    "nulls": {"messages": [SYSTEM, HI, {**HELLO, "tool_calls": None, "weight": None}], "tools": None},
    "ShareGPT": {"conversations": shared(("human", "hi"), ("gpt", "42")), "system": "Be brief."},
    "Alpaca": {"instruction": "hi", "input": "", "output": "42", "system": "Be brief."},
    "prompt": {"prompt": "hi", "completion": "42", "system": "Be brief."},
    "prompt of messages": {"prompt": [SYSTEM, HI], "completion": [HELLO]},
}  # fmt: skip
BRIEF = (
    "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nhi<|im_end|>\n"
    "<|im_start|>assistant\n42<|im_end|>\n",
    "42<|im_end|>\n",
)


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_the_same_tokens(name, learn, capsys):
    assert learn(FORMATS[name]) == [BRIEF]
    assert "note" not in capsys.readouterr().out


@pytest.mark.parametrize("name", ["Alpaca", "messages", "prompt of messages"])
def test_a_csv_file_gives_the_same_tokens(name, tmp_path):
    cells = [v if isinstance(v, str) else json.dumps(v) for v in FORMATS[name].values()]
    with open(path := tmp_path / "chats.csv", "w", newline="") as file:
        csv.writer(file).writerows([list(FORMATS[name]), cells, cells])
    assert learned(path, bytewise("qwen2_5")) == [BRIEF]


def test_alpacas_input_and_history_are_in_the_conversation():
    row = {"instruction": "Add.", "input": "1 2", "output": "3", "history": [["hi", "42"]]}
    expected = [HI, HELLO, message("user", "Add.\n\n1 2"), message("assistant", "3")]
    assert chats.to_chat(row).messages == expected


def test_tools_and_calls_are_learned_from_each_format(learn, tmp_path):
    ((text, labels),) = expected = learn(WITH_TOOLS)
    assert json.dumps(TOOLS[0]) in text
    assert "<tool_response>\nrain\n" in text
    assert labels == (
        '<tool_call>\n{"name": "weather", "arguments": {"city": "Bern"}}\n</tool_call><|im_end|>\n'
        "42<|im_end|>\n"
    )
    turns = ("human", "hi"), ("function_call", json.dumps(CALL)), ("observation", "rain")
    sharegpt = {"conversations": shared(*turns, ("gpt", "42")), "tools": json.dumps([WEATHER])}
    assert learn(sharegpt) == expected
    turns = [message("assistant", None, function_call=CALL), message("function", "rain")]
    assert learn({"messages": [HI, *turns, HELLO], "functions": [WEATHER]}) == expected
    datasets.Dataset.from_list([WITH_TOOLS] * 2).to_parquet(tmp_path / "chats.parquet")
    assert learned(tmp_path / "chats.parquet", bytewise("qwen2_5")) == expected


def calling(call):
    return {"messages": [HI, message("assistant", "", tool_calls=[call])]}


@pytest.mark.parametrize("key", ["arguments", "args", "parameters", "input"])
@pytest.mark.parametrize("template", ["qwen2_5", "llama3_1", "deepseekv3"])
def test_a_calls_arguments_are_learned_under_each_name(key, template, learn):
    ((_, labels),) = learn(calling({"name": "weather", key: {"city": "Bern"}, "id": "1"}), template)
    assert '{"city": "Bern"}' in labels


def test_arguments_may_be_plain_text(learn):
    assert '"print(1)"' in learn(calling({"name": "python", "arguments": "print(1)"}))[0][1]


def test_sharegpts_keys_do_not_replace_a_messages_own(learn):
    assert learn({"messages": [SYSTEM, {**HI, "from": "Ann"}, {**HELLO, "value": "0.7"}]}) == [
        BRIEF
    ]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [HI, message("assistant", "wrong", weight=0), HI, {**HELLO, "weight": 1}]},
        {"messages": [HI, message("assistant", "wrong", weight="0"), HI, HELLO]},
        {"prompt": [HI, message("assistant", "wrong"), HI], "completion": [HELLO]},
    ],
)
def test_a_turn_of_weight_0_or_in_a_prompt_is_read_but_not_learned(row, learn):
    ((text, labels),) = learn(row)
    assert "wrong" in text
    assert labels == "42<|im_end|>\n"


def test_a_template_that_rewrites_earlier_turns_gives_a_sequence_for_each(learn):
    thinking = message("assistant", "<think>\nhm\n</think>\n\n42")
    row = {"messages": [HI, thinking, HI, {**HELLO, "reasoning_content": "oh"}]}
    (_, first), (text, second) = learn(row, "qwen3")
    assert first == "<think>\nhm\n</think>\n\n42<|im_end|>\n"
    assert second == first.replace("hm", "oh")
    assert "hm" not in text


def test_a_rows_arguments_reach_the_template(learn):
    row = {"messages": [HI, HELLO], "chat_template_kwargs": {"enable_thinking": False}}
    assert learn(row, "qwen3")[0][1] == "42<|im_end|>\n"


@pytest.mark.parametrize(
    ("template", "row", "cause"),
    [
        ("llama3", WITH_TOOLS, "drops the tool 'weather'"),
        ("llama3", {"messages": [HI, CALLING]}, "drops the call of 'weather' in message 2"),
        ("llama3_1", {"messages": [HI, {**CALLING, "content": "Wait."}]}, "drops the text of message 2"),
        ("gptoss", {"messages": [HI, {**CALLING, "tool_calls": [CALL, {"name": "b"}]}]}, "drops the call of 'b'"),
        ("phi3", {"messages": [HI, HELLO, message("tool", "rain"), HELLO]}, "drops the text of message 3"),
        ("deepseek_r1_distill", {"messages": [HI, message("assistant", "<think>a</think>b")]}, "drops the reasoning"),
        ("qwen3", {"messages": [HI, message("assistant", "So.<think>a</think>b")]}, "drops the text before"),
        ("gemma", FORMATS["messages"], "refuses it: System role not supported"),
    ],
)  # fmt: skip
def test_what_a_template_drops_or_refuses_is_named(template, row, cause, learn):
    with pytest.raises(SystemExit, match=f"line 1: the model's chat template {cause}"):
        learn(row, template)


def test_what_is_beside_the_conversation_is_pointed_out(learn, capsys):
    turns = [SYSTEM, {**HI, "name": "Ann"}, {**HELLO, "reasoning_content": "hm", "votes": 3}, HI]
    assert learn({"messages": turns, "id": 7}) == [BRIEF]
    printed = capsys.readouterr().out
    for what in ('"id"', '"name"', '"reasoning_content"', '"votes"', "the last turn to learn"):
        assert f"{what} is ignored in 2 conversations, first in" in printed


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"text": "a"}, r'expected "messages", .*it has \["text"\]'),
        ({"messages": 1}, '"messages" must be a list'),
        ({"messages": [message("robot", "a")]}, 'message 1 needs a "role".*robot'),
        ({"messages": [HI, message("assistant", None)]}, 'message 2 needs a string .* "content"'),
        ({"messages": [message("user", [{"type": "image_url"}]), HELLO]}, "message 1 has a part of type 'image_url'"),
        ({"messages": [HI]}, "a conversation needs an assistant's turn"),
        ({"messages": [HI, {**HELLO, "weight": 0}]}, "a conversation needs .* of weight 1"),
        ({"messages": [HI, {**HELLO, "weight": 0.5}]}, 'message 2 has the "weight" 0.5'),
        ({"messages": [HI, {**CALLING, "tool_calls": [{**CALL, "arguments": "{"}]}]}, 'message 2 has "arguments" that must be JSON'),
        ({"messages": [HI, HELLO], "tools": [{"type": "web_search"}]}, 'each of the "tools" must be a function'),
        (calling({"name": "weather", "params": {"a": 1}}), "message 2 has a tool call with 'params'"),
        ({"messages": [HI, message("assistant", "\ud83d")]}, "message 2 has .* half of a character"),
        ({"messages": [HI, HELLO], "chat_template_kwargs": {"tokenize": 1}}, ".* sets itself"),
        ({"instruction": "a", "response": "b"}, 'expected a string "output"'),
        ({"prompt": str([HI]), "completion": str([HELLO])}, '"prompt" must be JSON'),
        ({"prompt": "a", "chosen": "b"}, 'expected a string "completion"'),
    ],
)  # fmt: skip
def test_a_bad_row_is_named(row, cause, tmp_path):
    path = write_lines(tmp_path / "chats.jsonl", [FORMATS["messages"], row])
    with pytest.raises(SystemExit, match=f"line 2: {cause}"):
        finetune_chat.read_chats(source(path))


@pytest.mark.hub
def test_the_default_models_turns_are_found(tmp_path):
    default = transformers.AutoTokenizer.from_pretrained(finetune_chat.parse_options([]).model)
    path = write_lines(tmp_path / "chats.jsonl", [{"messages": [HI, HELLO] * 2}] * 2)
    assert learned(path, default)[0][1] == "42<|im_end|>\n" * 2
    with pytest.raises(SystemExit, match="line 2: the model's chat template drops the call"):
        learned(write_lines(path, [{"messages": [HI, m]} for m in (HELLO, CALLING)]), default)


def test_the_synthetic_chats_are_well_formed():
    rows = list(finetune_chat.synthetic_rows().values())
    assert len(rows) > 100
    assert [{"messages": chats.to_chat(row).messages} for row in rows] == rows


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"instruction": "hi", "output": ""}, "answer"),
        ({"prompt": "hi", "completion": " \n"}, "answer"),
        ({"messages": [HI, message("assistant", []), HI, HELLO]}, "answer"),
        ({"instruction": " ", "input": "", "output": "42"}, "question"),
        ({"prompt": [SYSTEM], "completion": "42"}, "question"),
    ],
)
def test_an_empty_turn_is_left_out_aloud(row, cause, tmp_path, capsys):
    unlearned = {"messages": [HI, message("assistant", "", weight=0), HI, HELLO]}
    path = write_lines(tmp_path / "chats.jsonl", [WITH_TOOLS, row, unlearned])
    assert list(finetune_chat.read_chats(source(path))) == [f"{path}, line {n}" for n in (1, 3)]
    assert f"1 row is left out for an empty {cause}: {path}, line 2\n" in capsys.readouterr().out


def test_a_missing_value_is_left_out_aloud_and_a_short_answer_is_kept(tmp_path, capsys):
    missing = ["a,#N/A", "a,NULL", "a, nan", "a,#DIV/0!", "NA,b"]
    meant = ["a,Na", "a,N/A", "a,null", "a,NULL is no value", "a,[{'role': 'admin'}]"]
    (path := tmp_path / "chats.csv").write_text("\n".join(["prompt,completion", *missing, *meant]))
    found = finetune_chat.read_chats(source(path)).values()
    assert [f"a,{chat.messages[1]['content']}" for chat in found] == meant
    assert "5 rows are left out for a missing value" in capsys.readouterr().out
