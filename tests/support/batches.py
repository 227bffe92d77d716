"""Makes batches through OpenAI's client, and reads their results."""

import json

import openai

from tests.support.cluster import wait_until

ENDPOINT = "/v1/completions"


def openai_client(api, key):
    return openai.OpenAI(base_url=f"{api.url}/v1", api_key=key, max_retries=0)


def row(number, **body):
    body = {"prompt": f"Row {number}", "temperature": 0, "max_tokens": 8, "ignore_eos": True} | body
    return {"custom_id": str(number), "method": "POST", "url": ENDPOINT, "body": body}


def as_jsonl(rows):
    return "".join(json.dumps(each) + "\n" for each in rows).encode()


def create_batch(client, content):
    file = client.files.create(file=("rows.jsonl", content), purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint=ENDPOINT, completion_window="24h")


def wait_for_batch(
    client, batch_id, condition=lambda batch: batch.status not in ("validating", "in_progress", "cancelling")
):
    return wait_until(lambda: condition(batch := client.batches.retrieve(batch_id)) and batch, 120, interval=0.1)


def read_results(client, file_id):
    return [json.loads(line) for line in client.files.content(file_id).content.splitlines()]


def texts_by_id(results):
    return {result["custom_id"]: result["response"]["body"]["choices"][0]["text"] for result in results}
