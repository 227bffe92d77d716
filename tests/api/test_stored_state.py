"""Stored responses, files and batches through OpenAI's client, with the private store of `baton up`."""

import codecs

import openai
import pytest

from tests.support import openai_schema
from tests.support.batches import as_jsonl, create_batch, openai_client, read_results, row, texts_by_id, wait_for_batch
from tests.support.templates import CLOCK, WEATHER

GREEDY = {"model": "tiny", "temperature": 0, "max_output_tokens": 12}


@pytest.fixture
def client(api):
    with openai_client(api, "first-secret") as client:
        yield client


def streamed(client, **request):
    *_, last = client.responses.create(stream=True, **request)
    return last.response


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_continued_conversation_is_the_same_as_one_that_is_sent_whole(client, is_streamed):
    history = []
    previous_id = None
    for question in ("One?", "Two?", "Three?"):
        history.append({"role": "user", "content": question})
        request = GREEDY | {"instructions": f"Answer {question}"}
        whole = client.responses.create(input=history, store=False, **request)
        request |= {"input": question, "previous_response_id": previous_id}
        response = streamed(client, **request) if is_streamed else client.responses.create(**request)
        assert (response.output_text, response.usage.input_tokens) == (whole.output_text, whole.usage.input_tokens)
        assert (response.previous_response_id, response.store, whole.store) == (previous_id, True, False)
        assert client.responses.retrieve(response.id) == response
        history += whole.output
        previous_id = response.id
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(whole.id)


def test_reasoning_and_calls_are_kept_for_the_results_that_follow(scripted):
    tools = [{"type": "function", "strict": False, **each} for each in (WEATHER, CLOCK)]
    request = {"model": "tiny", "temperature": 0, "tools": tools}
    with openai_client(scripted, "none") as client:
        first = client.responses.create(input="Hello", **request)
        assert [item.type for item in first.output] == ["reasoning", "message", "function_call", "function_call"]
        results = [
            {"type": "function_call_output", "call_id": call.call_id, "output": "Yes"} for call in first.output[2:]
        ]
        continued = client.responses.create(input=results, previous_response_id=first.id, **request)
        whole = client.responses.create(
            input=[{"role": "user", "content": "Hello"}, *first.output, *results], **request
        )
    assert continued.usage.input_tokens == whole.usage.input_tokens > first.usage.input_tokens


def test_input_items_are_listed_in_pages_and_a_deleted_response_is_gone(client):
    texts = [f"Part {number}" for number in range(5)]
    response = client.responses.create(input=[{"role": "user", "content": text} for text in texts], **GREEDY)
    assert [item.content[0].text for item in client.responses.input_items.list(response.id, limit=2)] == texts[::-1]
    assert client.responses.input_items.list(response.id, order="asc").data[0].content[0].text == texts[0]
    client.responses.delete(response.id)
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(response.id)
    with pytest.raises(openai.BadRequestError) as refusal:
        client.responses.create(input="More", previous_response_id=response.id, **GREEDY)
    assert refusal.value.code == "previous_response_not_found"


def test_a_batch_answers_like_live_requests_and_reports_each_bad_row_by_its_line(api, client):
    good = [row(number) for number in range(20)]
    content = as_jsonl(good[:10]) + b"\n{oops\n" + as_jsonl([row("long", max_tokens=10**6), *good[10:]])
    created = create_batch(client, codecs.BOM_UTF8 + content.replace(b"\n", b"\r\n"))
    batch = wait_for_batch(client, created.id)
    assert batch.status == "completed"
    assert batch.request_counts.model_dump() == {"total": 22, "completed": 20, "failed": 2}
    live = {each["custom_id"]: api.complete(**each["body"])["choices"][0]["text"] for each in good}
    assert texts_by_id(read_results(client, batch.output_file_id)) == live
    unreadable, too_long = read_results(client, batch.error_file_id)
    assert (unreadable["custom_id"], unreadable["error"]["line"]) == (None, 12)
    assert (too_long["custom_id"], too_long["response"]["status_code"]) == ("long", 400)
    assert too_long["error"]["message"].startswith("Line 13: The maximum context length")
    assert next(iter(client.batches.list())) == batch
    assert {batch.output_file_id, batch.error_file_id} <= {
        file.id for file in client.files.list(purpose="batch_output")
    }
    with pytest.raises(openai.BadRequestError, match="its status is completed"):
        client.batches.cancel(batch.id)


def test_a_cancelled_batch_keeps_its_results_and_names_the_other_rows(client):
    created = create_batch(client, as_jsonl([row("quick"), *(row(number, max_tokens=400) for number in range(5000))]))
    wait_for_batch(client, created.id, lambda batch: batch.request_counts.completed)
    assert client.batches.cancel(created.id).status == "cancelling"
    batch = wait_for_batch(client, created.id)
    done = read_results(client, batch.output_file_id)
    left = read_results(client, batch.error_file_id)
    assert batch.status == "cancelled"
    assert {result["error"]["code"] for result in left} == {"batch_cancelled"}
    assert "quick" in texts_by_id(done)
    assert len({result["custom_id"] for result in done + left}) == len(done + left) == 5001


@pytest.mark.parametrize(
    ("content", "code"), [(b"\r\n\r\n", "empty_file"), (b"x\n" * 50_001, "too_many_rows")], ids=len
)
def test_a_batch_with_no_rows_or_too_many_fails_at_once(client, content, code):
    batch = wait_for_batch(client, create_batch(client, content).id)
    assert (batch.status, batch.errors.data[0].code, batch.output_file_id) == ("failed", code, None)


def test_a_large_file_comes_back_as_it_was_sent(client):
    content = bytes(range(256)) * 80_000
    file = client.files.create(file=("größe.jsonl", content), purpose="batch")
    assert (file.bytes, file.filename) == (len(content), "größe.jsonl")
    assert client.files.retrieve(file.id) == client.files.wait_for_processing(file.id) == file
    assert client.files.content(file.id).content == content
    assert client.files.delete(file.id).deleted
    assert file.id not in [each.id for each in client.files.list()]


@pytest.mark.parametrize(
    ("method", "path", "options", "cause"),
    [
        ("POST", "/v1/files", {"json": {}}, "must be multipart/form-data"),
        ("POST", "/v1/files", {"files": {"file": b"x"}, "data": {"purpose": "fine-tune"}}, "purpose must be batch"),
        ("POST", "/v1/files", {"files": {"other": b"x"}}, "lacks the field file"),
        ("POST", "/v1/files", {"files": [("file", b"x"), ("file", b"y")]}, "more than one file"),
        ("POST", "/v1/files", {"files": {"upload": b"x" * 100_000}}, "Put the content in its field file"),
        ("POST", "/v1/batches", {"json": {"input_file_id": "a", "endpoint": "/cluster"}}, "endpoint must be one of"),
        ("POST", "/v1/batches", {"json": {"endpoint": "/v1/completions"}}, "input_file_id"),
        ("GET", "/v1/batches?limit=0", {}, "limit must be"),
        ("GET", "/v1/files?after=nothing", {}, "not in the list"),
    ],
)
def test_a_wrong_request_is_explained(api, method, path, options, cause):
    files_before = api.http.get("/v1/files").json()
    response = api.http.request(method, path, **options)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]
    assert api.http.get("/v1/files").json() == files_before


def test_no_key_reaches_anothers_state(api, client):
    response = client.responses.create(input="A secret", **GREEDY)
    batch = wait_for_batch(client, create_batch(client, as_jsonl([row(0)])).id)
    with openai_client(api, "second-secret") as other:
        attempts = [
            *((call, response.id) for call in (other.responses.retrieve, other.responses.delete)),
            (other.responses.input_items.list, response.id),
            *((call, batch.id) for call in (other.batches.retrieve, other.batches.cancel)),
            *((call, batch.output_file_id) for call in (other.files.retrieve, other.files.content, other.files.delete)),
        ]
        for call, state_id in attempts:
            with pytest.raises(openai.NotFoundError):
                call(state_id)
        with pytest.raises(openai.NotFoundError):
            other.batches.create(input_file_id=batch.input_file_id, endpoint=batch.endpoint, completion_window="24h")
        with pytest.raises(openai.BadRequestError):
            other.responses.create(input="Repeat it", previous_response_id=response.id, **GREEDY)
        assert list(other.files.list()) == list(other.batches.list()) == []
    assert client.responses.retrieve(response.id) == response


@pytest.mark.skipif(not openai_schema.SCHEMA_FILE, reason="OPENAI_OPENAPI_JSON is not set")
def test_a_stored_response_fits_openais_schema(api, client):
    first = client.responses.create(input="One", **GREEDY)
    second = client.responses.create(input="Two", previous_response_id=first.id, **GREEDY)
    openai_schema.validate(api.http.get(f"/v1/responses/{second.id}").json())
