"""How each kind of layer keeps its cache in one worker's shard of a block. `block_layout.py` makes these layouts."""

from dataclasses import dataclass

from common_engine.config import STRIP
from common_engine.config.model_config import DTYPE_BYTES, KV_DTYPE_BYTES, RecurrentConfig
from common_engine.support.math import cdiv

# This is part of the fingerprint. Change it whenever the bytes of a block change their meaning.
LAYOUT_VERSION = "strips-1"


@dataclass(frozen=True)
class PageLayout:
    """Keys and values, as [KV head][layer][keys, values]. A page is one KV head in one layer.

    The C++ and reference kernels divide a page into strips of 16 positions, so their nodes can exchange blocks:

        keys    [padded_head_dim / pack][16][pack]
        values  [16 / pack][padded_head_dim][pack]

    `pack` is 2 in bfloat16 and 1 otherwise, so that the values which a dot-product instruction sums lie side by side.
    float8 is E4M3 with no scale, and saturates at 448.
    """

    dtype: str
    num_layers: int
    num_kv_heads: int
    head_dim: int
    block_size: int
    # In a model whose layers differ in shape, a block is [slice][layer][KV head of the slice], and each slice is
    # padded to `padded_slice_bytes`. Otherwise a slice is simply one KV head.
    heads_per_slice: int = 1
    padded_slice_bytes: int = 0

    @property
    def padded_head_dim(self) -> int:
        return cdiv(self.head_dim, STRIP) * STRIP

    @property
    def pack(self) -> int:
        return 2 if self.dtype == "bfloat16" else 1

    @property
    def page_bytes(self) -> int:
        return 2 * self.block_size * self.padded_head_dim * KV_DTYPE_BYTES[self.dtype]

    @property
    def slice_bytes(self) -> int:
        return self.padded_slice_bytes or self.num_layers * self.heads_per_slice * self.page_bytes

    @property
    def slice_stride(self) -> int:
        """The distance between two slices, in elements."""
        return self.slice_bytes // KV_DTYPE_BYTES[self.dtype]

    @property
    def block_bytes(self) -> int:
        return self.num_kv_heads // self.heads_per_slice * self.slice_bytes


@dataclass(frozen=True)
class LatentLayout:
    """Latent attention's cache, as [layer][position][latent vector, RoPE key, indexer's key] on every backend."""

    dtype: str
    num_layers: int
    latent_dim: int
    rope_dim: int
    index_dim: int  # This is 0 without sparse attention.
    block_size: int
    compress_ratio: int = 1  # the number of tokens that one position stands for

    @property
    def positions_per_block(self) -> int:
        return self.block_size // self.compress_ratio

    @property
    def width(self) -> int:
        return self.latent_dim + self.rope_dim + self.index_dim

    @property
    def page_bytes(self) -> int:
        return self.positions_per_block * self.width * KV_DTYPE_BYTES[self.dtype]

    @property
    def block_bytes(self) -> int:
        return self.num_layers * self.page_bytes


@dataclass(frozen=True)
class StateLayout:
    """A recurrent state, in float32, as [slice][layer][page] on every backend. A block holds the state at one position.

    A page has the [head][state_size][head_dim] states of the slice's heads, and then the convolution's last inputs as
    [conv_kernel_size - 1][channel]. The channels go by group: its query, its key, and the values of its heads.
    Mamba-1 convolves only the values.
    """

    num_heads: int  # This and `num_groups` count those of one slice.
    num_groups: int
    state_size: int
    head_dim: int
    num_channels: int  # of the convolution, in one slice
    conv_kernel_size: int
    num_slices: int
    num_layers: int
    page_bytes: int

    @property
    def conv_offset(self) -> int:
        """The index in a page at which the convolution's inputs start."""
        return self.num_heads * self.state_size * self.head_dim

    @property
    def page_stride(self) -> int:
        return self.page_bytes // DTYPE_BYTES["float32"]

    @property
    def block_bytes(self) -> int:
        return self.num_slices * self.num_layers * self.page_bytes


@dataclass(frozen=True)
class CompressedLayout:
    """The caches of one layer of compressed attention, each of which is in a KV cache group of its own."""

    window: LatentLayout
    entries: LatentLayout | None  # This is None in a layer that has only the window.
    groups_per_entry: int

    def num_state_values(self, head_dim: int) -> int:
        """The size of the float32 state in which a compressor keeps its unfinished entries."""
        return 3 * self.groups_per_entry * head_dim

    @property
    def state_bytes(self) -> int:
        """The attention's compressor has the start of the state, and the indexer's has the rest."""
        return self.num_state_values(self.entries.width) * DTYPE_BYTES["float32"] if self.entries else 0


def state_bytes(recurrent: RecurrentConfig) -> int:
    """Returns the size of one sequence's whole state in one layer."""
    num_values = recurrent.num_values * recurrent.state_size
    num_values += (recurrent.conv_kernel_size - 1) * recurrent.num_conv_channels
    return num_values * DTYPE_BYTES["float32"]
