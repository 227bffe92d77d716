"""How keys and values lie in a block. The C++ and reference kernels share it, so their nodes can exchange blocks.

A block is [KV head][layer][keys, values][strip]. A page is one KV head in one layer, and a strip holds 16 positions:

    keys    [padded_head_dim / pack][16][pack]
    values  [16 / pack][padded_head_dim][pack]

`pack` is 2 in bfloat16 and 1 otherwise, so that the values which a dot-product instruction sums lie side by side.
float8 is E4M3 with no scale, and saturates at 448.
"""

from dataclasses import dataclass

from common_engine.config import STRIP
from common_engine.config.model_config import DTYPE_BYTES, ModelConfig
from common_engine.support.math import cdiv

# This is part of the fingerprint. Change it whenever the bytes of a block change their meaning.
LAYOUT_VERSION = "strips-1"


@dataclass(frozen=True)
class PageLayout:
    dtype: str
    num_layers: int
    num_kv_heads: int
    head_dim: int
    block_size: int

    @classmethod
    def of(cls, config: ModelConfig, block_size: int) -> "PageLayout":
        return cls(config.kv_cache_dtype, config.num_layers, config.num_kv_heads, config.head_dim, block_size)

    @property
    def padded_head_dim(self) -> int:
        return cdiv(self.head_dim, STRIP) * STRIP

    @property
    def pack(self) -> int:
        return 2 if self.dtype == "bfloat16" else 1

    @property
    def page_bytes(self) -> int:
        """The size of the keys and values of one KV head in one layer of a block."""
        value_bytes = 1 if self.dtype == "float8" else DTYPE_BYTES[self.dtype]
        return 2 * self.block_size * self.padded_head_dim * value_bytes

    @property
    def block_bytes(self) -> int:
        return self.num_kv_heads * self.num_layers * self.page_bytes
