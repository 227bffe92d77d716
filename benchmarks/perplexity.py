"""What int8 weights do to perplexity, on Python's own language reference, which comes with the interpreter."""

import math
import statistics
import sys
from pydoc_data.topics import topics

from baton import LLM, SamplingParams
from common_engine.config import DEFAULT_MODEL

PASSAGES, CHARACTERS = 16, 2400


def perplexity(model: str, quantization: str | None) -> float:
    texts = sorted({text[:CHARACTERS] for text in topics.values() if len(text) >= CHARACTERS})[:PASSAGES]
    llm = LLM(model, quantization=quantization, kv_cache_size="512MiB")
    results = llm.generate(texts, SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
    pairs = (pair for r in results for pair in zip(r.prompt_token_ids[1:], r.prompt_logprobs[1:], strict=True))
    return math.exp(-statistics.fmean(scores[token].logprob for token, scores in pairs))


if __name__ == "__main__":
    plain, int8 = (perplexity(sys.argv[1] if sys.argv[1:] else DEFAULT_MODEL, kind) for kind in (None, "int8"))
    print(f"perplexity {plain:.3f}, and {int8:.3f} with int8: {int8 / plain - 1:+.2%}")
