"""Counts the chat templates in a folder for which Baton's prompts equal transformers', and whose outputs it parses.

    python -m benchmarks.chat_templates FOLDER

Whether a template has a format for calls or reasoning is decided here, by transformers alone, and not by
the code that detects formats. Every template is used with the default model's tokeniser.
"""

import argparse
import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from common_engine.checkpoint.files import Checkpoint
from common_engine.config import DEFAULT_MODEL, ModelSettings
from common_engine.frontend.chat.renderer import Chat, ChatRenderer
from common_engine.frontend.chat.template import ChatTemplate
from common_engine.frontend.output.parser import AssistantMessage, OutputParser, OutputStructure
from common_engine.frontend.tokenizer import Tokenizer
from common_engine.support.errors import RequestError

Message = dict[str, Any]
# A model's generation_config.json lists the tokens that end its message. A template alone does not.
END_OF_TURN = re.compile(
    r"<\|(im_end|eot_id|eom_id|end_of_text|(END|START)_OF_TURN_TOKEN|END_RESPONSE|call|return|observation|user)\|>"
    r"|<\uff5cend▁of▁sentence\uff5c>|<seed:eos>|<turn\|>|<\|tool_response>|<sep>|<\|message_sep\|>\s*$"
    r"|<\|end\|>(?!<\|start\|>)"
)


def tool(name: str, **properties: dict[str, Any]) -> dict[str, Any]:
    described = {key: schema | {"description": f"The {key}."} for key, schema in properties.items()}
    parameters = {"type": "object", "properties": described, "required": list(properties)[:1]}
    return {"type": "function", "function": {"name": name, "description": f"Does {name}.", "parameters": parameters}}


STRING = {"type": "string"}
OPTIONS = {"type": "object", "properties": {"seat": STRING}, "additionalProperties": STRING}
TOOLS = [
    tool(
        "book_trip",
        city=STRING,
        code=STRING,
        days={"type": "integer"},
        direct={"type": "boolean"},
        options=OPTIONS,
        price={"type": "number"},
        stops={"type": "array", "items": STRING},
    ),
    tool("files.write-note", text=STRING),
    tool("get_time"),
]
TRIP = {
    "city": "Tromsø, 東京 🙂",
    "code": "0150",
    "days": 3,
    "direct": False,
    "options": {"bags": [{"kg": 7.5}, None, True], "seat": 'the "aisle"'},
    "price": -12.5,
    "stops": ["Bodø", "1"],
}
NOTE = {"text": 'She said "it\'s {done}", <b>twice</b>.\n  if a < b:\n\tprint([1, 2])  # C:\\data'}
CALLS = [("book_trip", TRIP), ("files.write-note", NOTE), ("get_time", {})]
REASONING = 'The user wants "Tromsø".\n\nSo 1 < 2, and [a] is {b}.'
REPLY = 'It is "cold" in 東京.\nTake a coat.'
QUESTION = {"role": "user", "content": "Plan my trip to Tromsø."}
THINKING_ON = {"enable_thinking": True, "thinking": True}


def calling(calls: list[tuple[str, Any]], *, as_text: bool = False, **fields: Any) -> Message:
    listed = [
        {
            "id": f"trip{number:05}",
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(value, ensure_ascii=False) if as_text else value},
        }
        for number, (name, value) in enumerate(calls)
    ]
    return {"role": "assistant", "content": "", "tool_calls": listed, **fields}


def conversations(as_text: bool) -> dict[str, tuple[list[Message], list[Any] | None, list[str]]]:
    """Returns each conversation's messages, its tools, and words that a prompt must contain if nothing is lost."""
    system = {"role": "system", "content": "Answer in Nynorsk."}
    history = [
        QUESTION,
        {"role": "assistant", "content": "For how long?"},
        {"role": "user", "content": "Three days 🙂"},
    ]
    result = {"role": "tool", "tool_call_id": "trip00000", "name": "book_trip", "content": "Booked as XK42."}
    loop = [QUESTION, calling(CALLS[:1], as_text=as_text), result]
    return {
        "plain": ([QUESTION], None, ["Plan my"]),
        "multi-turn": (history, None, ["Plan my", "how long", "Three days"]),
        "multi-turn with a system message": (
            [system, *history],
            None,
            ["Nynorsk", "Plan my", "how long", "Three days"],
        ),
        "tools offered": ([QUESTION], TOOLS, ["Plan my", "get_time"]),
        "tool call and result": (loop, TOOLS, ["Plan my", "get_time", "0150", "XK42"]),
    }


class TemplateCheck:
    def __init__(self, tokenizer: Tokenizer, reference: Any, source: str) -> None:
        """`reference` is a plain `AutoTokenizer`, which Baton has not touched."""
        self._tokenizer = tokenizer
        self._reference = reference
        self._source = source
        template = ChatTemplate(tokenizer, source)
        self._renderer = ChatRenderer(template, template)

    def outcomes(self) -> Iterator[tuple[str, str]]:
        for name in conversations(False):
            yield f"prompt, {name}", self._compare_prompt(name)
        yield "calls", self._parse_calls()
        yield "reasoning", self._parse_reasoning()

    def _apply_reference(self, messages: list[Message], tools: list[Any] | None, **options: Any) -> Any:
        options = {"tokenize": False, "return_dict": False, "chat_template": self._source, **options}
        try:
            return self._reference.apply_chat_template(messages, tools, **options)
        except Exception:
            return ""

    def _compare_prompt(self, name: str) -> str:
        # OpenAI's API gives a call's arguments as text. Most templates want an object, and a few want the text.
        sent, tools, words = conversations(True)[name]
        try:
            ours = self._renderer.render(Chat(messages=sent, tools=tools)).text
        except RequestError:
            ours = ""
        for messages in (conversations(False)[name][0], sent):
            if all(word in self._apply_reference(messages, tools, add_generation_prompt=True) for word in words):
                ids = self._apply_reference(messages, tools, add_generation_prompt=True, tokenize=True)
                return "equal" if self._tokenizer.encode(ours, add_special_tokens=False) == ids else "FAILED"
        theirs = "loses text" if self._apply_reference(messages, tools, add_generation_prompt=True) else "raises"
        if not ours and theirs == "raises":
            return "both refuse"
        return f"transformers {theirs}, Baton keeps all" if all(word in ours for word in words) else "FAILED"

    def _output(self, message: Message, variables: dict[str, Any]) -> str:
        """Returns what the model writes for the message: all from the generation prompt to the message's end."""
        prompt = self._apply_reference([QUESTION], TOOLS, add_generation_prompt=True, **variables)
        prompt = prompt.rpartition(QUESTION["content"])[2]
        whole = self._apply_reference([QUESTION, message], TOOLS, **variables).rpartition(QUESTION["content"])[2]
        shared = re.sub(r"<[^<>]*$", "", os.path.commonprefix([prompt, whole]))  # noqa: RUF071
        output = whole[len(shared) :]
        # Where the two differ, the model still does not repeat the tag with which the prompt ends.
        last_tag = re.search(r"<[^<>]+>$", prompt.rstrip())
        if prompt != shared and last_tag:
            output = output.lstrip().removeprefix(last_tag[0]).lstrip()
        return END_OF_TURN.split(output)[0].rstrip()

    def _parse_calls(self) -> str:
        for as_text in (False, True):
            if "0150" not in self._output(calling(CALLS[:1], as_text=as_text), {}):
                continue
            together = self._output(calling(CALLS, as_text=as_text), {})
            groups = [[call] for call in CALLS] + ([CALLS] if "get_time" in together else [])
            outputs = [(self._output(calling(calls, as_text=as_text), {}), ("", "", calls)) for calls in groups]
            return self._outcome(outputs, {})
        return "no format"

    def _parse_reasoning(self) -> str:
        fields = {"reasoning_content": REASONING, "reasoning": REASONING}
        parts = [{"type": "thinking", "thinking": REASONING}, {"type": "text", "text": REPLY}]
        blocks = [{"type": "thoughts", "text": REASONING}, {"type": "response", "text": REPLY}]
        candidates = [
            ({"role": "assistant", "content": REPLY, **fields}, (REASONING, REPLY, [])),
            (calling(CALLS[:1], **fields), (REASONING, "", CALLS[:1])),
            ({"role": "assistant", "content": parts}, (REASONING, REPLY, [])),
            ({"role": "assistant", "content": {"blocks": blocks}}, (REASONING, REPLY, [])),
        ]
        outputs = [(self._output(message, THINKING_ON), expected) for message, expected in candidates]
        outputs = [(text, expected) for text, expected in outputs if REASONING in text]
        return self._outcome(outputs, THINKING_ON) if outputs else "no format"

    def _outcome(self, outputs: list[tuple[str, Any]], variables: dict[str, Any]) -> str:
        try:
            structure = self._renderer.render(Chat(messages=[QUESTION], tools=TOOLS, variables=variables)).structure
        except RequestError:
            return "FAILED"
        for text, expected in outputs:
            splits = [list(text), *([text[:cut], text[cut:]] for cut in range(len(text)))]
            if any(parse(structure, chunks) != json.dumps(expected) for chunks in splits):
                return "FAILED"
        return "parsed back"


def parse(structure: OutputStructure, chunks: list[str]) -> str:
    """Returns the reasoning, the content and the calls as JSON, in which 1, 1.0 and true differ."""
    parser = OutputParser(structure)
    output = AssistantMessage.of([part for chunk in chunks for part in parser.feed(chunk)] + parser.feed("", last=True))
    try:
        calls = [(call.name, json.loads(call.arguments)) for call in output.calls]
    except ValueError:
        return ""
    return json.dumps((output.reasoning, output.content, calls))


def measure(folder: Path, model: str) -> dict[str, Counter[str]]:
    from transformers import AutoTokenizer

    checkpoint = Checkpoint.open(ModelSettings(model=model))
    tokenizer = Tokenizer(checkpoint)
    reference = AutoTokenizer.from_pretrained(checkpoint.folder)
    counts: dict[str, Counter[str]] = {}
    for path in sorted(folder.glob("*.jinja")):
        for check, outcome in TemplateCheck(tokenizer, reference, path.read_text(encoding="utf-8")).outcomes():
            counts.setdefault(check, Counter())[outcome] += 1
            if outcome in ("FAILED", "both refuse"):
                print(f"{path.name}: {check}: {outcome}")
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="A folder of .jinja files.")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="The model whose tokeniser is used.")
    arguments = parser.parse_args()
    counts = measure(arguments.folder, arguments.model)
    if not counts:
        parser.error(f"{arguments.folder} has no .jinja file.")
    for check, outcomes in counts.items():
        print(f"{check}: " + "; ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common()))


if __name__ == "__main__":
    main()
