"""Conversations in the common formats, as tokens with labels on the assistant's turns."""

from __future__ import annotations

import copy
import json
import re
from dataclasses import dataclass
from typing import Any

import jinja2
from trl.data_utils import common_prefix_length

Message = dict[str, Any]

COLUMNS = ("messages", "conversations", "instruction", "prompt")
"""OpenAI's, ShareGPT's, Alpaca's and TRL's. The first that a row has tells its format."""
ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function"], "tool"),
}
TEXT_PARTS = ("text", "input_text", "output_text")
ARGUMENTS = ("arguments", "args", "parameters", "input")
"""What OpenAI, LangChain, Llama and Anthropic call those of a tool call."""
NO_VALUE = re.compile(r"NA|<NA>|NaN|nan|NULL|\\N|#N/A|#[A-Z/0]+[!?]")
"""What R, pandas, databases and spreadsheets leave in a cell. A person may mean N/A or null."""
MESSAGE_LIST = re.compile(rf"""\[\s*{{.*("role"\s*:|'role': '({"|".join(ROLES)})')""", re.DOTALL)
"""In JSON, or as Python prints it, which is how pandas writes one to a CSV file."""
IGNORED = -100


@dataclass
class Chat:
    messages: list[Message]
    learned: list[int]
    """The indices of the assistant's turns, but for those of weight 0."""
    settings: dict[str, Any]
    """The template's other arguments, such as the tools."""
    unused: list[str]
    """What the row has beside the conversation."""

    def texts(self, role: str) -> list[str]:
        """Those of this role's turns, but for calls and for answers of weight 0."""
        return [
            message["content"].strip()
            for index, message in enumerate(self.messages)
            if message["role"] == role and (role != "assistant" or index in self.learned)
            if not message.get("tool_calls")
        ]

    def flaw(self) -> str:
        """Why the conversation is not worth learning, if so."""
        answers, questions = self.texts("assistant"), self.texts("user")
        if not all(answers):
            return "an empty answer"
        if not (questions and all(questions)):
            return "an empty question"
        if any(map(NO_VALUE.fullmatch, answers + questions)):
            return "a missing value, such as NULL, in place of a text"
        return ""


def to_chat(row: dict[str, Any]) -> Chat:
    """Raises a `ValueError` that says what is wrong with the row."""
    row = {key: value for key, value in row.items() if value is not None}
    turns = take_turns(row)
    messages, learned = [], []
    for number, turn in enumerate(turns, 1):
        try:
            message = to_message(turn)
        except ValueError as error:
            raise ValueError(f"message {number} {error}") from None
        if not messages and message["role"] != "system" and row.get("system"):
            messages.append({"role": "system", "content": take_text(row, "system")})
        if message["role"] == "assistant" and int(message.pop("weight", 1)):
            learned.append(len(messages))
        messages.append(message)
    if not learned or messages[0]["role"] == "assistant":
        raise ValueError(
            "a conversation needs an assistant's turn of weight 1, and must not start with one"
        )
    settings = dict(decoded(row.pop("chat_template_kwargs", ""), dict, '"chat_template_kwargs"'))
    if taken := settings.keys() & {"add_generation_prompt", "tokenize", "return_dict"}:
        raise ValueError(f'"chat_template_kwargs" has {min(taken)!r}, which the recipe sets itself')
    if tools := decoded(row.pop("tools", "") or row.pop("functions", ""), list, '"tools"'):
        settings["tools"] = [as_function(tool, 'each of the "tools"') for tool in tools]
    unused = [f'the column "{key}"' for key, value in row.items() if value != ""]
    if learned[-1] < len(messages) - 1:
        unused.append("what follows the last turn to learn")
    return Chat(messages[: learned[-1] + 1], learned, settings, unused)


def take_turns(row: dict[str, Any]) -> list[Any]:
    """Removes the columns that hold the turns from `row`."""
    column = next((name for name in COLUMNS if name in row), None)
    if column in ("messages", "conversations"):
        return decoded(row.pop(column), list, f'"{column}"')
    if column == "instruction":
        history = decoded(row.pop("history", ""), list, '"history"')
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise ValueError('"history" must hold pairs of a question and an answer')
        parts = [take_text(row, "instruction"), take_text(row, "input") if "input" in row else ""]
        last = ["\n\n".join(filter(str.strip, parts)), take_text(row, "output")]
        return [
            {"role": role, "content": text}
            for pair in (*history, last)
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]
    if column == "prompt":
        prompt = take_messages(row, "prompt", "user")
        completion = take_messages(row, "completion", "assistant")
        return [{**m, "weight": 0} if isinstance(m, dict) else m for m in prompt] + completion
    raise ValueError(
        'expected "messages", "conversations", "instruction" and "output", or "prompt" and '
        f'"completion"; it has {json.dumps(list(row))}'
    )


def take_messages(row: dict[str, Any], column: str, role: str) -> list[Any]:
    """A list of messages, also as JSON in a cell, or else the text of one message."""
    value = row.get(column)
    if isinstance(value, list) or MESSAGE_LIST.match(str(value)):
        return decoded(row.pop(column), list, f'"{column}"')
    return [{"role": role, "content": take_text(row, column)}]


def take_text(row: dict[str, Any], column: str) -> str:
    if not isinstance(row.get(column), str):
        raise ValueError(f'expected a string "{column}"')
    return row.pop(column)


def decoded(value: Any, kind: type, what: str) -> Any:
    """OpenAI, ShareGPT and CSV files hold some lists and objects as JSON in a string."""
    try:
        value = (json.loads(value) if value else kind()) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise ValueError(f"{what} must be JSON ({error.msg})") from None
    if not isinstance(value, kind):
        raise ValueError(f"{what} must be {'a list' if kind is list else 'an object'}")
    return value


def as_function(item: Any, what: str) -> dict[str, Any]:
    """A tool or a call as templates expect it, inside {"type": "function", "function": ...}."""
    item = decoded(item, dict, what)
    item = item if "function" in item else {"function": item}
    if not isinstance(item["function"], dict) or not isinstance(item["function"].get("name"), str):
        raise ValueError(f'{what} must be a function with a "name"')
    return item if "type" in item else {"type": "function", **item}


def to_message(turn: Any) -> Message:
    turn = dict(turn) if isinstance(turn, dict) else {}
    for key, in_sharegpt in (("role", "from"), ("content", "value")):
        if key not in turn:
            turn[key] = turn.pop(in_sharegpt, None)
    if str(turn["role"]) not in ROLES:
        raise ValueError(f'needs a "role", one of {", ".join(ROLES)}; it has {turn["role"]!r}')
    message = {key: value for key, value in turn.items() if value is not None}
    if message["role"] == "function_call":
        message["function_call"] = message.pop("content", "")
    message["role"] = ROLES[message["role"]]
    if message["role"] != "assistant":
        message.pop("weight", None)
    elif message.get("weight", 1) not in (0, 1, "0", "1"):
        raise ValueError(f'has the "weight" {message["weight"]!r}, which must be 0 or 1')

    if calls := message.pop("tool_calls", None) or message.pop("function_call", None):
        calls = decoded(calls, list | dict, "has tool calls that")
        message["tool_calls"] = [
            to_call(c) for c in (calls if isinstance(calls, list) else [calls])
        ]
        message.setdefault("content", "")
    if isinstance(parts := message.get("content"), list):
        for part in parts:
            kind = part.get("type", "text") if isinstance(part, dict) else type(part).__name__
            if kind not in TEXT_PARTS or not isinstance(part.get("text"), str):
                raise ValueError(f"has a part of type {kind!r}, and this recipe trains on text")
        message["content"] = "".join(part["text"] for part in parts)
    if not isinstance(message.get("content"), str):
        raise ValueError('needs a string or a list of parts as its "content", or "tool_calls"')
    if half := re.search("[\ud800-\udfff]", message["content"]):
        raise ValueError(f"has {half[0]!r}, which is half of a character")
    return message


def to_call(item: Any) -> dict[str, Any]:
    """Templates write the arguments as JSON themselves, and would quote a string again."""
    call = as_function(item, "has a tool call that")
    function = {key: value for key, value in call["function"].items() if value is not None}
    arguments = function.pop(next((key for key in ARGUMENTS if key in function), ""), {})
    if not arguments and (others := function.keys() - {"name", "id", "type", "index"}):
        raise ValueError(f'has a tool call with {min(others)!r} in place of "arguments"')
    # Some tools take plain text, such as code.
    if not isinstance(arguments, str) or arguments.lstrip()[:1] in ("", "{"):
        arguments = decoded(arguments, dict, 'has "arguments" that')
    return {**call, "function": {**function, "arguments": arguments}}


def render(tokenizer: Any, messages: list[Message], **settings: Any) -> Any:
    """A few templates, such as DeepSeek-V3's, take a call's arguments only as a string."""
    errors = []
    for prepare in (list, with_arguments_as_json):
        try:
            return tokenizer.apply_chat_template(prepare(messages), return_dict=False, **settings)
        except (jinja2.TemplateError, TypeError) as error:
            errors.append(error)
    raise ValueError(f"the model's chat template refuses it: {errors[0]}")


def with_arguments_as_json(messages: list[Message]) -> list[Message]:
    messages = copy.deepcopy(messages)
    for function in [call["function"] for each in messages for call in each.get("tool_calls", [])]:
        if isinstance(function["arguments"], dict):
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    return messages


def tokenize(chat: Chat, tokenizer: Any) -> list[dict[str, list[int]]]:
    """Sequences with labels on the turns to learn, whether or not the template marks them.

    A turn is what the template adds after its prompt. A conversation is one sequence, unless the
    template rewrites earlier turns, as Qwen3's does; then each turn gets the context it would have.
    TRL's `assistant_only_loss` knows no weights, and only templates with generation markers.
    """
    rows: list[dict[str, list[int]]] = []
    for turn in chat.learned:
        prompt = render(
            tokenizer, chat.messages[:turn], add_generation_prompt=True, **chat.settings
        )
        ids = render(tokenizer, chat.messages[: turn + 1], **chat.settings)
        # Tokens may merge where the prompt ends.
        start = common_prefix_length(prompt, ids)
        labels = [IGNORED] * start + ids[start:]
        if rows and ids[: len(rows[-1]["input_ids"])] == rows[-1]["input_ids"]:
            earlier = rows.pop()["labels"]
            labels[: len(earlier)] = earlier
        rows.append({"input_ids": ids, "labels": labels})
    return rows
