"""The routes of embedding models, rerankers and classifiers, and the clients that people use on them."""

import base64
import contextlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import pytest

from baton import LLM
from tests.support.cluster import Cluster, baton_up, run_baton, wait_until
from tests.support.encoders import add_pooling, save_encoder
from tests.support.models import random_prompt
from tests.support.real_model import EMBEDDING_MODEL, RERANKER

EMBEDDINGS = "/v1/embeddings"
QUERY = "How many people live in Berlin?"
DOCUMENTS = ["The sea is salty.", "Berlin has 3.7 million inhabitants.", "Berlin is known for its museums."]


@contextlib.contextmanager
def serving(folder, model):
    """This starts in a third of the time of `baton up`."""
    with Cluster(folder, model) as cluster:
        cluster.start("decode", "decode", kv_cache_size="256MiB")
        api = cluster.router()
        api.wait_for_nodes("decode")
        yield api


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    with baton_up(tmp_path_factory.mktemp("embedder"), EMBEDDING_MODEL) as (launcher, api):
        assert "(0 prefill, 1 decode)" in launcher.log
        yield api


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("reranker"), RERANKER) as api:
        yield api


@pytest.fixture(scope="module")
def offline_embeddings():
    llm = LLM(EMBEDDING_MODEL, kv_cache_size="16MiB")
    return lambda inputs: [result.outputs.embedding for result in llm.embed(inputs, use_tqdm=False)]


def vectors(response):
    assert response.status_code == 200, response.text
    return [entry["embedding"] for entry in response.json()["data"]]


def embed_with_langchain(url, texts):
    from langchain_openai import OpenAIEmbeddings

    embeddings = OpenAIEmbeddings(model=EMBEDDING_MODEL, base_url=url, api_key="none", check_embedding_ctx_length=False)
    return [embeddings.embed_query(texts[0]), *embeddings.embed_documents(texts[1:])]


def test_every_form_of_input_and_output_has_the_bits_of_llm(embedder, offline_embeddings):
    expected = offline_embeddings(DOCUMENTS)
    token_ids = [embedder.post("/tokenize", prompt=text).json()["tokens"] for text in DOCUMENTS]
    for inputs in (DOCUMENTS, token_ids):
        assert vectors(embedder.post(EMBEDDINGS, input=inputs)) == expected
        assert vectors(embedder.post(EMBEDDINGS, input=inputs[1])) == expected[1:2]
    response = embedder.post(EMBEDDINGS, input=DOCUMENTS, encoding_format="base64")
    assert [np.frombuffer(base64.b64decode(each), "<f4").tolist() for each in vectors(response)] == expected
    assert response.json()["usage"]["prompt_tokens"] == sum(map(len, token_ids))


def test_the_openai_package_and_langchain_get_embeddings(embedder, offline_embeddings, in_references):
    expected = offline_embeddings(DOCUMENTS)
    with openai.OpenAI(base_url=f"{embedder.url}/v1", api_key="none", max_retries=0) as client:
        assert [
            each.embedding for each in client.embeddings.create(model=EMBEDDING_MODEL, input=DOCUMENTS).data
        ] == expected
        [short] = client.embeddings.create(model=EMBEDDING_MODEL, input=QUERY, dimensions=32).data
    assert (len(short.embedding), np.linalg.norm(short.embedding)) == (32, pytest.approx(1))
    assert in_references(embed_with_langchain, f"{embedder.url}/v1", DOCUMENTS) == expected


def test_rerank_score_and_classify_agree_with_llm(reranker):
    scores = [result.outputs.score for result in LLM(RERANKER).score(QUERY, DOCUMENTS, use_tqdm=False)]
    scored = reranker.post("/v1/score", text_1=QUERY, text_2=DOCUMENTS).json()
    assert scored["data"] == [{"index": index, "object": "score", "score": each} for index, each in enumerate(scores)]
    for path in ("/rerank", "/v1/rerank", "/v2/rerank"):
        assert reranker.post(path, query=QUERY, documents=DOCUMENTS, top_n=2).json()["results"] == [
            {"index": index, "relevance_score": scores[index], "document": {"text": DOCUMENTS[index]}}
            for index in (1, 2)
        ]
    [entry] = reranker.post("/classify", input=QUERY).json()["data"]
    assert (entry["label"], entry["num_classes"], len(entry["probs"])) == ("LABEL_0", 1, 1)


def test_an_embedding_model_reranks_by_cosine_similarity(embedder, offline_embeddings):
    query, *documents = np.array(offline_embeddings([QUERY, *DOCUMENTS]))
    best = embedder.post("/v1/rerank", query=QUERY, documents=DOCUMENTS).json()["results"][0]
    assert (best["index"], best["relevance_score"]) == (1, pytest.approx(query @ documents[1], abs=1e-6))


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (EMBEDDINGS, {"input": ["a", "word " * 255]}, "input[1]: An input is longer than the model's limit of 256"),
        (EMBEDDINGS, {"input": []}, "from 1 to 2048 inputs"),
        (EMBEDDINGS, {"input": [[]]}, "empty"),
        (EMBEDDINGS, {"input": [[99_999]]}, "check_embedding_ctx_length"),
        (EMBEDDINGS, {"input": "a", "dimensions": 385}, "dimensions"),
        (EMBEDDINGS, {"input": "a", "truncate_prompt_tokens": 257}, "truncate_prompt_tokens"),
        (EMBEDDINGS, {"input": "a", "prompt_name": "search"}, "not a prompt of this model"),
        ("/v1/score", {"text_1": ["a", "b"], "text_2": ["c", "d", "e"]}, "2 queries and 3 documents"),
        ("/classify", {"input": "a"}, "lacks the task classify. It has embed (/v1/embeddings) and score"),
        ("/v1/completions", {"prompt": "a"}, "lacks the task generate. It has embed"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}, "lacks the task generate"),
        ("/v1/responses", {"input": "a"}, "lacks the task generate"),
    ],
)
def test_a_bad_request_gets_400_with_the_cause(embedder, path, body, cause):
    refusal = embedder.post(path, **body)
    assert refusal.status_code == 400
    assert cause in refusal.json()["error"]["message"]


def test_a_long_input_is_cut_on_request(embedder):
    response = embedder.post(EMBEDDINGS, input="word " * 100_000, truncate_prompt_tokens=-1)
    assert vectors(response) == vectors(embedder.post(EMBEDDINGS, input="word " * 254))


def test_the_rag_example_runs(embedder, reranker, real_model, tmp_path):
    with serving(tmp_path, real_model) as chat:
        urls = [f"--{name}={api.url}/v1" for name, api in [("chat", chat), ("embed", embedder), ("rerank", reranker)]]
        command = [sys.executable, Path(__file__).parents[2] / "docs" / "rag.py", "Where can guests park?", *urls]
        source, answer = subprocess.check_output(command, text=True, timeout=120).split("Answer:")
    assert source == "Source: Guests can park behind the bakery on Mill Street.\n"
    assert "Mill Street" in answer


def test_killing_a_node_changes_no_embedding(tmp_path):
    model = add_pooling(save_encoder(tmp_path / "model"), "mean")
    prompts = [random_prompt(length) for length in range(1, 80)]
    with Cluster(tmp_path, model) as cluster, ThreadPoolExecutor(1) as client:
        cluster.start("decode", "doomed", faulty=True)
        api = cluster.router()
        api.wait_for_nodes("doomed")
        cluster.switch("doomed", "hold_at_0").touch()
        response = client.submit(api.post, EMBEDDINGS, input=prompts)
        wait_until(cluster.switch("doomed", "held").exists)
        cluster.processes["doomed"].kill()
        cluster.start("decode", "spare")
        expected = [result.outputs.embedding for result in LLM(model).embed(prompts, use_tqdm=False)]
        assert vectors(response.result()) == expected


@pytest.mark.parametrize("command", [["simulate", "--gpu", "H100"], ["bench", "latency"]], ids=str)
def test_the_tools_for_decoders_refuse_a_pooling_model(tmp_path, command):
    result = run_baton(*command, "--model", save_encoder(tmp_path))
    assert result.returncode != 0
    assert "is for decoders that generate text" in result.stderr


def test_a_pooling_model_has_no_prefill_pool(tmp_path):
    result = run_baton("up", save_encoder(tmp_path), "--prefill", 1, "--port", 0)
    assert result.returncode != 0
    assert "has no prefill pool" in result.stderr
