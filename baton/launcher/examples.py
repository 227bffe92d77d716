"""What `baton up` prints once it is ready. The request that it suggests depends on what the model can do."""

import json
import shlex
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from baton.config import UpSettings

_QUESTION = "Why is the sky blue? Answer in two sentences."
_DOCUMENTS = ["Air scatters blue light more than red.", "The sea is salty."]


class Example(NamedTuple):
    path: str
    body: dict[str, Any] | None  # With None, a recording is uploaded.

    def command(self, url: str, headers: str, model: str | None = None) -> str:
        if self.body is None:
            model_field = f" --form-string {shlex.quote(f'model={model}')}" if model else ""
            return f"curl {url}{self.path}{headers}{model_field} -F file=@recording.mp3"
        body = shlex.quote(json.dumps({"model": model, **self.body} if model else self.body))
        return f"curl -N {url}{self.path} -H 'Content-Type: application/json'{headers} -d {body}"


def example_for(tasks: Collection[str], *, has_chat_template: bool) -> Example:
    if "transcription" in tasks:
        return Example("/v1/audio/transcriptions", None)
    if "embed" in tasks:
        return Example("/v1/embeddings", {"input": _QUESTION})
    if "score" in tasks:
        return Example("/v1/rerank", {"query": "Why is the sky blue?", "documents": _DOCUMENTS})
    if "classify" in tasks:
        return Example("/classify", {"input": _DOCUMENTS})
    if not has_chat_template:
        return Example("/v1/completions", {"prompt": _QUESTION, "max_tokens": 64, "stream": True})
    messages = [{"role": "user", "content": _QUESTION}]
    return Example("/v1/chat/completions", {"messages": messages, "temperature": 0, "max_tokens": 128, "stream": True})


def banner(models: Sequence[UpSettings], url: str, example: Example, *, names_models: bool) -> str:
    """The example is for the first model."""
    first = models[0]
    headers = ""
    if first.num_prefill_nodes and first.placement == "auto":
        # Automatic placement would not disaggregate so short a prompt, and the example should use both pools.
        headers += " -H 'x-baton-placement: remote'"
    if first.api_key or first.api_keys_file:
        headers += ' -H "Authorization: Bearer ${BATON_API_KEY:-$VLLM_API_KEY}"'
    if names_models:
        lines = "".join(f"  {_title(model)} ({_describe_pools(model)})\n" for model in models)
        heading = f"Baton is serving these models at {url}\n{lines}"
    else:
        heading = f"Baton is serving {first.model} at {url} ({_describe_pools(first)}).\n"
    command = example.command(url, headers, first.served_names[0] if names_models else None)
    return f"\n{heading}Try it from another terminal:\n\n{command}\n\nOpen {url}/ to watch it work. Ctrl-C stops it.\n"


def _title(settings: UpSettings) -> str:
    name = settings.served_names[0]
    return f"{name}@{settings.model_version}" if settings.model_version else name


def _describe_pools(settings: UpSettings) -> str:
    pools = f"{settings.num_prefill_nodes} prefill, {settings.decode} decode"
    if settings.role == "auto":
        pools += ", until the load changes that"
    return f"{settings.encode} encode, {pools}" if settings.encode else pools
