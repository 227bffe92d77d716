"""A model's perplexity on a text, by the method of `llama-perplexity -c 512`, so that the two can be compared.

The text is cut into chunks of 512 tokens, and the last 255 tokens of each are scored.
"""

import argparse
import math
import statistics
from pathlib import Path

from baton import LLM, SamplingParams
from common_engine.checkpoint.files import Checkpoint
from common_engine.config import ModelSettings
from common_engine.frontend.tokenizer import Tokenizer

CHUNK_TOKENS = 512
FIRST_SCORED = CHUNK_TOKENS // 2 + 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--chunks", type=int, default=16)
    parser.add_argument("--quantization")
    arguments = parser.parse_args()
    tokenizer = Tokenizer(Checkpoint.open(ModelSettings(model=arguments.model)))
    token_ids = tokenizer.encode(arguments.text.read_text(encoding="utf-8"))
    if len(token_ids) < arguments.chunks * CHUNK_TOKENS:
        parser.error(f"the text has only {len(token_ids) // CHUNK_TOKENS} chunks")
    llm = LLM(arguments.model, quantization=arguments.quantization, kv_cache_size="512MiB")
    scored = []
    for index in range(arguments.chunks):
        chunk = token_ids[index * CHUNK_TOKENS : (index + 1) * CHUNK_TOKENS]
        [result] = llm.generate([chunk], SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
        scored += [result.prompt_logprobs[i][chunk[i]].logprob for i in range(FIRST_SCORED, CHUNK_TOKENS)]
        print(f"After chunk {index + 1}: {math.exp(-statistics.fmean(scored)):.4f}", flush=True)


if __name__ == "__main__":
    main()
