"""POST /v1/messages and /v1/messages/count_tokens. Each request is turned into the chat that it amounts to."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, Field, SkipValidation

from common_engine.frontend.chat.renderer import Chat
from common_engine.frontend.output.parser import OutputStructure
from common_engine.frontend.reasoning_limit import find_spelt_marker
from common_engine.frontend.tokenizer import Tokenizer
from common_engine.frontend.tools.definitions import MAX_TOOLS
from common_engine.support.errors import RequestError, brief
from router.api.anthropic.content import SystemContent, Turns, to_chat_messages
from router.api.anthropic.reply import MessageReply
from router.api.conversation import Conversation
from router.api.interface import Json, PreparedRequest, UnsupportedFields
from router.api.openai.protocol import FAIL_FAST, GenerationBody, TemplateFields
from router.api.served_models import ServedModel
from router.api.tokenizing import encode_prompt


class AnthropicTool(BaseModel):
    type: str | None = None
    name: str
    description: str | None = None
    # The chat renderer checks the schema, with limits on its size and depth.
    input_schema: SkipValidation[dict[str, Any] | None] = None
    strict: bool | None = None

    def as_function(self) -> Json:
        if self.type not in (None, "custom"):
            message = f"The built-in tool {brief(self.type)} is not supported. Define a tool with an input_schema."
            raise RequestError(message, "tools")
        function = {
            "name": self.name,
            "description": self.description,
            "parameters": self.input_schema,
            "strict": self.strict,
        }
        return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


class AnthropicToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def as_chat_tool_choice(self) -> str | Json:
        if self.type != "tool":
            return "required" if self.type == "any" else self.type
        if self.name is None:
            raise RequestError("tool_choice has the type tool, but no name.", "tool_choice")
        return {"type": "function", "function": {"name": self.name}}


class Thinking(BaseModel):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, Field(ge=0, lt=2**31)] | None = None
    display: Literal["summarized", "omitted"] | None = None


class JsonOutputFormat(BaseModel):
    type: Literal["json_schema"]
    json_schema: SkipValidation[dict[str, Any]] = Field(alias="schema")


class OutputConfig(BaseModel):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: JsonOutputFormat | None = None


class CountTokensBody(TemplateFields):
    """The fields that decide a message's prompt."""

    unsupported: ClassVar[UnsupportedFields] = {**TemplateFields.unsupported, "container": (), "mcp_servers": ([],)}

    messages: Turns
    system: SystemContent | None = None
    tools: Annotated[list[AnthropicTool], Field(max_length=MAX_TOOLS, fail_fast=True)] | None = None
    tool_choice: AnthropicToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None

    @property
    def wants_thinking(self) -> bool:
        return self.thinking is not None and self.thinking.type != "disabled"

    def chat(self, *, is_streamed: bool) -> Chat:
        messages = to_chat_messages(self.system, self.messages)
        variables: Json = {"enable_thinking": self.wants_thinking}
        if self.output_config and self.output_config.effort:
            variables["reasoning_effort"] = self.output_config.effort
        return Chat(
            messages=messages,
            tools=[tool.as_function() for tool in self.tools] if self.tools else None,
            tool_choice=self.tool_choice.as_chat_tool_choice() if self.tool_choice else None,
            parallel_tool_calls=not (self.tool_choice and self.tool_choice.disable_parallel_tool_use),
            continue_final_message=messages[-1]["role"] == "assistant",
            variables=variables | (self.chat_template_kwargs or {}),
            stream=is_streamed,
        )


class MessagesBody(GenerationBody, CountTokensBody):
    format_param: ClassVar[str] = "output_config.format"
    unsupported: ClassVar[UnsupportedFields] = {
        **GenerationBody.unsupported,
        **CountTokensBody.unsupported,
        "n": (1,),
        "output_format": (),
        "response_format": (),
        "use_beam_search": (False,),
    }

    max_tokens: Annotated[int, Field(ge=1, lt=2**31)]
    stop_sequences: Annotated[list[str], FAIL_FAST] | None = None

    def thinking_budget(self, structure: OutputStructure, tokenizer: Tokenizer) -> int | None:
        """Ignores a `budget_tokens` that cannot be enforced, since clients must send one to enable thinking."""
        budget_tokens = self.thinking.budget_tokens if self.thinking else None
        if budget_tokens is None or find_spelt_marker(structure, tokenizer):
            return self.thinking_token_budget
        return budget_tokens

    def find_conversation(self) -> Conversation:
        return Conversation.of_messages(self.messages, [getattr(self, "metadata", None)])

    def format_as_structured_outputs(self) -> Json | None:
        output_format = self.output_config and self.output_config.format
        return {"json": output_format.json_schema} if output_format else None


def prepare_message(body: MessagesBody, model: ServedModel) -> PreparedRequest:
    input_processor = model.input_processor
    prompt = input_processor.render_chat(body.chat(is_streamed=bool(body.stream)))
    params = body.sampling_params(
        input_processor,
        max_tokens=body.max_tokens,
        stop=body.stop_sequences or body.stop,
        thinking_token_budget=body.thinking_budget(prompt.structure, input_processor.tokenizer),
    )
    engine_prompt = input_processor.encode_chat(
        prompt, model.limits, fetched=model.fetched_media, may_truncate=body.may_truncate
    )
    inputs = body.process(model, [engine_prompt], params, prompt.structure)
    omits_thinking = body.thinking is not None and body.thinking.display == "omitted"
    reply = MessageReply(model.name_in_reply(body.model), shows_thinking=body.wants_thinking and not omits_thinking)
    return PreparedRequest(model_id=model.id, inputs=inputs, reply=reply, is_streamed=bool(body.stream))


def count_tokens(body: CountTokensBody, model: ServedModel) -> Json:
    prompt = model.input_processor.render_chat(body.chat(is_streamed=False))
    return {"input_tokens": len(encode_prompt(prompt, model, add_special_tokens=False))}
