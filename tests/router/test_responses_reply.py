import pytest

from common_engine.frontend.output.choice import ChoiceDelta
from common_engine.frontend.output.parser import MessageDelta
from common_engine.protocol.events import Token
from router.api.openai.responses_reply import ResponsesReply
from router.api.openai.responses_tools import ResponsesTools
from router.streams.stats import Usage


@pytest.mark.parametrize(("arguments", "status"), [('{"city": "Oslo"}', "completed"), ('{"city": "Os', "incomplete")])
def test_a_call_that_the_model_broke_off_is_not_completed(arguments, status):
    tools = ResponsesTools([{"type": "function", "name": "weather"}])
    reply = ResponsesReply(
        model="a", version="", tokenizer=None, echoed_fields={}, tool_names=tools.names, num_top_logprobs=None
    )
    parts = [MessageDelta("call", "weather"), MessageDelta("arguments", arguments), MessageDelta("content", "Done.")]
    response = reply.whole([[ChoiceDelta(Token(0, 0, 5), 0, parts, finish_reason="stop")]], Usage())
    assert [item["status"] for item in response["output"]] == [status, "completed"]
