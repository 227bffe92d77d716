"""Embedding throughput on texts of mixed lengths in float32, against sentence-transformers and ONNX Runtime.

It needs `pip install sentence-transformers onnxruntime onnx`. Every engine takes text, and has all the cores.
"""

import argparse
import base64
import contextlib
import multiprocessing
import random
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from typing import Any

import httpx
import huggingface_hub
import numpy as np
import numpy.typing as npt
from tokenizers import Tokenizer

from baton import LLM
from benchmarks.interleaved import median_seconds
from common_engine.support.resources import usable_cores

Vectors = npt.NDArray[np.float32]
Embed = Callable[[list[str]], Vectors]

_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_ONNX_EXPORT = "Xenova/all-MiniLM-L6-v2"
_MAX_TOKENS = 256
_BATCH_SIZE = 32  # This is the default of sentence-transformers.
_NUM_CLIENTS = 4


def mixed_texts(count: int) -> list[str]:
    """Their lengths are log-normal, with a median of 48 tokens and a tail up to the model's limit."""
    words = sorted(word for word in _load_tokenizer().get_vocab() if word.isascii() and word.isalpha())
    rng = random.Random(0)
    lengths = (min(max(round(48 * rng.lognormvariate(0, 0.8)), 4), _MAX_TOKENS) for _ in range(count))
    return [" ".join(rng.choices(words, k=length - 2)) for length in lengths]


def _load_tokenizer() -> Tokenizer:
    tokenizer = Tokenizer.from_file(huggingface_hub.hf_hub_download(_MODEL, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _baton() -> Embed:
    llm = LLM(_MODEL, dtype="float32", device="cpu")
    return lambda texts: np.array([each.outputs.embedding for each in llm.embed(texts, use_tqdm=False)], np.float32)


def _sentence_transformers() -> Embed:
    import sentence_transformers

    embed: Embed = sentence_transformers.SentenceTransformer(_MODEL, device="cpu").encode
    return embed


def _onnx_runtime() -> Embed:
    """Its own optimiser fuses the graph, and texts are batched by length as sentence-transformers batches them."""
    import onnxruntime
    from onnxruntime.transformers.optimizer import optimize_model

    fused = optimize_model(huggingface_hub.hf_hub_download(_ONNX_EXPORT, "onnx/model.onnx"), "bert")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cores()
    session = onnxruntime.InferenceSession(fused.model.SerializeToString(), options)
    tokenizer = _load_tokenizer()
    tokenizer.enable_padding()

    def embed_batch(texts: list[str]) -> Vectors:
        encodings = tokenizer.encode_batch(texts)
        ids = np.array([encoding.ids for encoding in encodings])
        mask = np.array([encoding.attention_mask for encoding in encodings])
        [states] = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})
        sums = (mask[:, None, :].astype(np.float32) @ states)[:, 0]
        vectors: Vectors = sums / np.linalg.norm(sums, axis=1, keepdims=True)
        return vectors

    def embed(texts: list[str]) -> Vectors:
        order = np.argsort([len(text) for text in texts])
        batches = _in_calls_of(_BATCH_SIZE, [texts[index] for index in order])
        return np.concatenate([embed_batch(batch) for batch in batches])[np.argsort(order)]

    return embed


_ENGINES = {"Baton": _baton, "sentence-transformers": _sentence_transformers, "ONNX Runtime": _onnx_runtime}
_loaded: dict[str, Embed] = {}


def _embed_in_worker(name: str, calls: list[list[str]]) -> Vectors:
    if name not in _loaded:
        _loaded[name] = _ENGINES[name]()
    return np.concatenate([_loaded[name](texts) for texts in calls])


def _embed_in_process(process: ProcessPoolExecutor, name: str, calls: list[list[str]]) -> Vectors:
    return process.submit(_embed_in_worker, name, calls).result()


def _embed_on_server(client: httpx.Client, calls: list[list[str]]) -> Vectors:
    def post(texts: list[str]) -> list[Any]:
        response = client.post("/v1/embeddings", json={"input": texts, "encoding_format": "base64"})
        entries = response.raise_for_status().json()["data"]
        return [np.frombuffer(base64.b64decode(entry["embedding"]), "<f4") for entry in entries]

    with ThreadPoolExecutor(_NUM_CLIENTS) as clients:
        return np.concatenate(list(clients.map(post, calls)))


def _in_calls_of(size: int, texts: list[str]) -> list[list[str]]:
    return [texts[start : start + size] for start in range(0, len(texts), size)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--url", help=f"Also measure this `baton up {_MODEL} --dtype float32`.")
    args = parser.parse_args()
    texts = mixed_texts(args.texts)
    with contextlib.ExitStack() as stack:
        engines: dict[str, Callable[[list[list[str]]], Vectors]] = {}
        for name in _ENGINES:
            # In one process, the libraries would change each other's thread settings.
            process = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            engines[name] = partial(_embed_in_process, process, name)
        if args.url:
            client = stack.enter_context(httpx.Client(base_url=args.url, timeout=600))
            engines["Baton's server"] = partial(_embed_on_server, client)
        expected = engines["sentence-transformers"]([texts])
        for name, embed in engines.items():
            print(f"{name} differs from sentence-transformers by {np.abs(embed([texts]) - expected).max():.1e}.")
        for size in (len(texts), _BATCH_SIZE):
            runs = {name: partial(embed, _in_calls_of(size, texts)) for name, embed in engines.items()}
            for name, seconds in median_seconds(runs, args.rounds).items():
                print(f"{size} texts a call, {name}: {len(texts) / seconds:.0f} texts/s")


if __name__ == "__main__":
    main()
