"""OpenAI's Agents SDK, which keeps its conversation on the server."""


def run_two_turns(url):
    import agents
    import openai

    # The grammar of a strict tool would push the scripted model off its script.
    @agents.function_tool(strict_mode=False)
    def weather(city: str) -> str:
        return f"It rains in {city}."

    @agents.function_tool(strict_mode=False)
    def clock() -> str:
        return "It is noon."

    agents.set_tracing_disabled(True)
    agents.set_default_openai_client(openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none"), use_for_tracing=False)
    agent = agents.Agent(
        name="assistant",
        model="tiny",
        tools=[weather, clock],
        model_settings=agents.ModelSettings(temperature=0),
        # The scripted model calls its tools on every turn, so it would never end one by itself.
        tool_use_behavior="stop_on_first_tool",
    )
    first = agents.Runner.run_sync(agent, "Hello", auto_previous_response_id=True)
    tool_results = [item.to_input_item() for item in first.new_items if item.type == "tool_call_output_item"]
    second = agents.Runner.run_sync(agent, tool_results, previous_response_id=first.last_response_id)
    return [(run.final_output, run.last_response_id) for run in (first, second)]


def test_an_agent_calls_its_tools_and_continues_a_stored_conversation(scripted, in_references):
    (first_output, first_id), (second_output, second_id) = in_references(run_two_turns, scripted.url)
    assert first_output == second_output == "It rains in Oslo."
    first, second = (scripted.http.get(f"/v1/responses/{each}").json() for each in (first_id, second_id))
    assert second["previous_response_id"] == first_id
    assert second["usage"]["input_tokens"] > first["usage"]["total_tokens"]
    sent = scripted.http.get(f"/v1/responses/{second_id}/input_items").json()["data"]
    assert {item["type"] for item in sent} == {"function_call_output"}
