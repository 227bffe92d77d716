"""The request that `baton up` suggests once it is ready, which depends on what the model can do."""

import json
import shlex
from collections.abc import Collection
from typing import Any, NamedTuple

_QUESTION = "Why is the sky blue? Answer in two sentences."
_DOCUMENTS = ["Air scatters blue light more than red.", "The sea is salty."]


class Example(NamedTuple):
    path: str
    body: dict[str, Any] | None  # With None, a recording is uploaded.

    def command(self, url: str, headers: str) -> str:
        if self.body is None:
            return f"curl {url}{self.path}{headers} -F file=@recording.mp3"
        body = shlex.quote(json.dumps(self.body))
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
