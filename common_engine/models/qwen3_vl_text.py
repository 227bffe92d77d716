"""The language model of Qwen3-VL. On text it is Qwen3, because its RoPE then has the same position on every axis."""

from common_engine.models.qwen3 import Qwen3ForCausalLM


class Qwen3VLForCausalLM(Qwen3ForCausalLM):
    pass
