"""POST /v1/responses. Nothing is stored, so each request is turned into the chat that it amounts to."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, Field, SkipValidation

from common_engine.frontend.chat.messages import MAX_MESSAGES, Message, plain_message, plain_text
from common_engine.frontend.chat.renderer import Chat
from common_engine.frontend.json_limits import checked_json
from common_engine.frontend.tools.definitions import MAX_TOOLS_CHARACTERS
from common_engine.protocol.params import MAX_LOGPROBS, SamplingParams
from common_engine.support.errors import RequestError, brief
from router.api import shapes
from router.api.bodies import FAIL_FAST, GenerationBody, SchemaFormat, TemplateFields
from router.api.endpoint import Caller, Job, Json
from router.api.lazy_json import RawJson
from router.api.responses_reply import ResponsesReply, kept_bytes
from router.api.responses_tools import ResponsesTools, function_name


class TextFormat(SchemaFormat):
    type: Literal["text", "json_object", "json_schema"]


class TextOptions(BaseModel):
    format: TextFormat | None = None
    verbosity: Literal["medium"] | None = None


class ReasoningOptions(BaseModel):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    mode: Literal["standard"] | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None


def _check_metadata(value: Any) -> Any:
    """Stops at the first wrong entry. pydantic would make an error of each, unless it is 2.14 or later."""
    if isinstance(value, dict) and not all(isinstance(text, str) for text in value.values()):
        raise ValueError("its values must be strings")
    return value


class ResponsesBody(GenerationBody, TemplateFields):
    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **GenerationBody.unsupported,
        **TemplateFields.unsupported,
        "add_generation_prompt": (True,),
        "add_special_tokens": (False,),
        "background": (False,),
        "context_management": ([],),
        "continue_final_message": (False,),
        "conversation": (),
        "enable_response_messages": (False,),
        "include_reasoning": (True,),
        "length_penalty": (1,),
        "use_beam_search": (False,),
        "max_completion_tokens": (),
        "max_tokens": (),
        "n": (1,),
        "previous_input_messages": ([],),
        "previous_response_id": (),
        "prompt": (),
        "prompt_logprobs": (),
        "reasoning_effort": (),
        "response_format": (),
        "return_token_ids": (False,),
        "truncation": ("disabled",),
    }

    input: SkipValidation[str | list[shapes.InputItem]]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    tools: SkipValidation[list[shapes.ResponsesTool] | None] = None
    tool_choice: SkipValidation[shapes.FlatToolChoice | None] = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    include: Annotated[list[str], FAIL_FAST] | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] | None = None
    metadata: Annotated[dict[str, str], BeforeValidator(_check_metadata)] | None = None

    def output_format(self) -> tuple[Json | None, str]:
        format = self.text and self.text.format
        return (format.structured_outputs(format.type, "text.format") if format else None), "text.format"

    def chat(self, tools: ResponsesTools) -> Chat:
        instructions = [{"role": "system", "content": self.instructions}] if self.instructions else []
        messages = _messages(self.input)
        if self.reasoning and self.reasoning.context == "current_turn":
            _drop_earlier_reasoning(messages)
        return Chat(
            messages=instructions + messages,
            tools=tools.functions,
            tool_choice=tools.chat_choice(self.tool_choice),
            parallel_tool_calls=self.parallel_tool_calls is not False,
            variables=self.template_variables(self.reasoning.effort if self.reasoning else None),
        )

    def repeated_fields(self, params: SamplingParams, tools: ResponsesTools) -> Json:
        """What a response says about its request."""
        format = self.text.format if self.text and self.text.format else TextFormat(type="text")
        named = {"name": "output"} if format.type == "json_schema" else {}
        return {
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "metadata": self.metadata or {},
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "reasoning": {"effort": self.reasoning and self.reasoning.effort, "summary": None},
            "temperature": params.temperature,
            "top_p": params.top_p,
            "text": _verbatim(
                {"format": named | format.model_dump(by_alias=True, exclude_none=True, warnings=False)}, "text"
            ),
            "tool_choice": _verbatim(self.tool_choice or "auto", "tool_choice"),
            "tools": _verbatim(tools.offered, "tools"),
        }


def prepare_response(data: bytes, caller: Caller) -> Job:
    body = ResponsesBody.parse(data, caller.model)
    frontend = caller.model.frontend
    wants_logprobs = body.top_logprobs or "message.output_text.logprobs" in (body.include or ())
    logprobs = (body.top_logprobs or 0) if wants_logprobs else None
    params = body.sampling_params(frontend, logprobs=logprobs, max_tokens=body.max_output_tokens)
    tools = ResponsesTools(body.tools)
    try:
        prompt = frontend.render_chat(dataclasses.replace(body.chat(tools), stream=bool(body.stream)))
    except RequestError as error:
        raise tools.with_request_place(error) from None
    prompt = dataclasses.replace(prompt, shape=tools.applied_to(prompt.shape))
    tokens = frontend.encode_chat(prompt, caller.limits)
    requests, grammar = body.requests(caller, [tokens], params, prompt.shape)
    reply = ResponsesReply(caller.model, body.model, body.repeated_fields(params, tools), len(tokens), tools.names)
    return Job(requests, prompt.shape, grammar, reply, bool(body.stream), bytes_kept_per_token=kept_bytes(logprobs))


def _verbatim(value: Any, where: str) -> RawJson:
    """orjson itself refuses integers past 64 bits, which a schema may hold."""
    return RawJson(checked_json(value, where, 2 * MAX_TOOLS_CHARACTERS))


def _messages(items: Any) -> list[Message]:
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    if not (items and isinstance(items, list) and len(items) <= MAX_MESSAGES):
        raise RequestError(f"input must be a string or a list of items, within the limit of {MAX_MESSAGES}.", "input")
    messages: list[Message] = []
    for index, item in enumerate(items):
        message = plain_message(_as_message(item, f"input[{index}]"), f"input[{index}]")
        if messages and _continues(messages[-1], message):
            messages[-1].setdefault("tool_calls", []).extend(message.get("tool_calls", ()))
            messages[-1]["content"] += message["content"]
        else:
            messages.append(message)
    return messages


def _drop_earlier_reasoning(messages: list[Message]) -> None:
    last_question = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=0)
    for message in messages[:last_question]:
        message.pop("reasoning", None)
        message.pop("reasoning_content", None)


def _as_message(item: Any, where: str) -> Any:
    kind = item.get("type") or "message" if isinstance(item, dict) else None
    if kind == "message":
        return {"role": item.get("role"), "content": item.get("content")}
    if kind in ("function_call", "custom_tool_call"):
        arguments = item.get("arguments")
        if kind == "custom_tool_call":
            arguments = {"input": plain_text(item.get("input"), f"{where}.input")}
        function = {"name": function_name(item.get("name"), item.get("namespace")), "arguments": arguments}
        return {"role": "assistant", "tool_calls": [{"id": item.get("call_id"), "function": function}]}
    if kind in ("function_call_output", "custom_tool_call_output"):
        output = plain_text(item.get("output"), f"{where}.output")
        return {"role": "tool", "tool_call_id": item.get("call_id"), "content": output}
    if kind == "reasoning":
        return {"role": "assistant", "reasoning": plain_text(item.get("content") or [], f"{where}.content")}
    raise RequestError(f"{where} has the type {brief(kind)}, which is not supported.", where)


def _continues(last: Message, message: Message) -> bool:
    """One turn of the assistant is several items: its reasoning, its text and each of its calls."""
    is_same_speaker = last["role"] == message["role"] == "assistant"
    return is_same_speaker and "reasoning" not in message and not (last["content"] and message["content"])
