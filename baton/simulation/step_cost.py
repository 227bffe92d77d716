"""Derives a node's step-time model from a model's shape, its sharding and a GPU's data sheet.

A step takes the sum of its parts: each layer's fixed cost, the dense matrices, the experts, attention, and the
communication between the GPUs. Every GPU does an equal share, so the figures here are those of one.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from baton.simulation.gpus import GpuSpec
from common_engine.config.model_config import DTYPE_BYTES
from common_engine.config.model_size import AttentionCost, ModelSize
from common_engine.config.quantization import QuantizedDtype
from common_engine.distributed.parallel_layout import ParallelLayout
from common_engine.scheduler.step_time import AttentionWindow, StepTime
from common_engine.support.math import cdiv

# These four are assumptions, because the measured runs cannot tell them from the fitted constants.
_NETWORK_LATENCY_SECONDS = 20e-6  # It is added to a collective that crosses hosts.
_SAMPLE_SECONDS = 10e-6  # The host works this long on each output token.
_ACTIVATION_PASSES = 10  # Between its matrices, a layer reads or writes the hidden states this often.
_OPERATIONS_PER_STATE_VALUE = 8  # A recurrent layer spends these on each prompt token.


class Efficiency(NamedTuple):
    """How near a well-tuned engine comes to a GPU's data sheet."""

    memory_share: float  # of the memory bandwidth, once a kernel has started to read weights or KV
    matmul_share: float  # of the peak FLOP/s, in dense matrix multiplications and in attention
    expert_matmul_share: float  # of the peak FLOP/s, in the experts' many small ones
    link_share: float  # of a link's bandwidth, in a large collective
    layer_seconds: float  # for starting a layer's kernels, however small the step is
    routing_seconds: float  # on top of that, in a layer with experts
    collective_seconds: float  # the latency of a collective within a host
    request_seconds: float  # for a request's way through the server, apart from its steps


# `python -m benchmarks.gpu_costs` prints these.
FITTED_EFFICIENCY = Efficiency(
    memory_share=0.944,
    matmul_share=0.623,
    expert_matmul_share=0.458,
    link_share=0.534,
    layer_seconds=4.74e-05,
    routing_seconds=2.4e-05,
    collective_seconds=1.31e-05,
    request_seconds=0.0266,
)


@dataclass(frozen=True)
class StepCost:
    size: ModelSize
    parallel: ParallelLayout
    kv_share: float  # One tensor-parallel worker holds this share of a layer's KV. With few KV heads, it is a copy.
    gpu: GpuSpec
    efficiency: Efficiency = FITTED_EFFICIENCY

    def step_time(self) -> StepTime:
        """A step of a data-parallel rank is priced as if every other rank had one of the same size."""
        size = self.size
        tp_size = self.parallel.tp_size
        dense_parts = [part for part in size.parts if not part.is_routed]
        dense_bytes = sum(part.num_params * part.bytes_per_param for part in dense_parts)
        dense_read = self._read_seconds(dense_bytes / tp_size)
        dense_per_token = sum(self._matmul_seconds(2 * part.num_params, part.quantized_dtype) for part in dense_parts)
        lm_head_read = self._read_seconds(size.lm_head_bytes / tp_size)
        # Each sequence of a decode step samples one token, so its recurrent state is counted with that.
        per_draw = _SAMPLE_SECONDS + self._matmul_seconds(2 * size.num_lm_head_params)
        per_draw += self._read_seconds(size.state_bytes_per_step / tp_size)
        window = AttentionWindow.of(size.attention_costs)
        return StepTime(
            base=self._fixed_seconds() + dense_read + lm_head_read,
            per_token=self._elementwise_seconds() + self._communication_seconds() + self.expert_seconds_per_token(),
            per_token_past_knee=dense_per_token,
            per_draw=per_draw,
            per_pair=self._matmul_seconds(self._prefill_operations_per_pair()),
            per_context=sum(map(self._decode_attention_seconds, size.attention_costs)),
            knee=dense_read / dense_per_token,
            window_size=window.size,
            window_share=window.share,
            window_pair_share=window.pair_share,
            all_experts=self._read_seconds(size.expert_bytes / (tp_size * self.parallel.dp_size)),
            expert_share=size.share_of_experts(self.parallel.dp_size),
        )

    def expert_seconds_per_token(self) -> float:
        """This part of `per_token` is spread over all the data-parallel ranks, whichever of them has the token."""
        seconds_at_peak = sum(
            2 * part.num_params / self.gpu.flops(part.quantized_dtype) for part in self.size.parts if part.is_routed
        )
        return (
            self.size.share_of_experts(1)
            * seconds_at_peak
            / self.parallel.tp_size
            / self.efficiency.expert_matmul_share
        )

    def _read_seconds(self, num_bytes: float) -> float:
        return num_bytes / (self.gpu.gb_per_s * 1e9 * self.efficiency.memory_share)

    def _matmul_seconds(self, num_operations: float, dtype: QuantizedDtype | None = None) -> float:
        """The tensor-parallel workers share the operations."""
        return num_operations / self.parallel.tp_size / (self.gpu.flops(dtype) * self.efficiency.matmul_share)

    def _send_seconds(self, *, in_host: float = 0, between_hosts: float = 0) -> float:
        """The arguments are the bytes that one GPU sends."""
        at_peak = in_host / self.gpu.host_link_gb_per_s + between_hosts / self.gpu.network_gb_per_s
        return at_peak / 1e9 / self.efficiency.link_share

    def _latency_seconds(self, num_gpus: int) -> float:
        """The fixed cost of one collective among so many neighbouring GPUs."""
        if num_gpus == 1:
            return 0
        crosses_hosts = num_gpus > self.gpu.gpus_per_host
        return self.efficiency.collective_seconds + (_NETWORK_LATENCY_SECONDS if crosses_hosts else 0)

    @property
    def _hidden_bytes(self) -> int:
        config = self.size.config
        return config.hidden_size * DTYPE_BYTES[config.dtype]

    @property
    def _num_expert_layers(self) -> int:
        moe = self.size.config.moe
        return len(moe.layers) if moe else 0

    @property
    def _num_all_reduces(self) -> int:
        """One follows each layer's attention or recurrent part, and one its MLP or its experts."""
        config = self.size.config
        num_mixers = sum(layer is not None for layer in config.attention)
        num_mixers += len(config.recurrent.layers) if config.recurrent else 0
        return num_mixers + len(config.dense_layers) + self._num_expert_layers

    def _fixed_seconds(self) -> float:
        parallel = self.parallel
        seconds = self.size.config.num_layers * self.efficiency.layer_seconds
        seconds += self._num_expert_layers * self.efficiency.routing_seconds
        seconds += self._num_all_reduces * self._latency_seconds(parallel.tp_size)
        seconds += (parallel.pp_size - 1) * self._latency_seconds(parallel.tp_size * parallel.pp_size)
        if parallel.dp_size > 1:
            seconds += 2 * self._num_expert_layers * self._latency_seconds(parallel.num_workers)
        return seconds

    def _elementwise_seconds(self) -> float:
        """Every tensor-parallel worker runs the norms and the residual sums on the whole hidden state."""
        config = self.size.config
        num_passes = config.num_layers * config.num_residual_streams * _ACTIVATION_PASSES
        state_seconds = self._matmul_seconds(_OPERATIONS_PER_STATE_VALUE * self.size.num_state_values)
        return self._read_seconds(num_passes * self._hidden_bytes) + state_seconds

    def _communication_seconds(self) -> float:
        """The time that one token adds to the step's collectives."""
        parallel = self.parallel
        seconds = self._num_all_reduces * self._all_reduce_seconds()
        if parallel.tp_size * parallel.pp_size > self.gpu.gpus_per_host:
            seconds += (parallel.pp_size - 1) * self._send_seconds(between_hosts=self._hidden_bytes)
        else:
            seconds += (parallel.pp_size - 1) * self._send_seconds(in_host=self._hidden_bytes)
        if parallel.dp_size > 1:
            # The token goes to its experts and comes back. The tensor-parallel workers each send some of the tokens.
            seconds += 2 * self._num_expert_layers * self._all_to_all_seconds() / parallel.tp_size
        return seconds

    def _all_reduce_seconds(self) -> float:
        """Each host reduces in a ring, and then each of its GPUs reduces its own part with the other hosts."""
        num_hosts = cdiv(self.parallel.tp_size, self.gpu.gpus_per_host)
        num_local = self.parallel.tp_size / num_hosts
        return self._send_seconds(
            in_host=2 * (1 - 1 / num_local) * self._hidden_bytes,
            between_hosts=2 * (1 - 1 / num_hosts) * self._hidden_bytes / num_local,
        )

    def _all_to_all_seconds(self) -> float:
        """A token crosses the network once for each other host that has one of its experts, and is passed on there."""
        moe = self.size.config.moe
        assert moe

        def num_others_reached(num_places: int) -> float:
            return (num_places - 1) * (1 - math.pow(1 - 1 / num_places, moe.top_k))

        num_hosts = min(cdiv(self.parallel.num_workers, self.gpu.gpus_per_host), self.parallel.ep_size)
        return self._send_seconds(
            in_host=num_others_reached(self.parallel.ep_size) * self._hidden_bytes,
            between_hosts=num_others_reached(num_hosts) * self._hidden_bytes,
        )

    def _prefill_operations_per_pair(self) -> float:
        config = self.size.config
        mla = config.mla
        if mla is None or mla.indexer:
            return sum(cost.operations_per_token for cost in self.size.attention_costs)
        # For a prompt it is cheaper to expand the latent vectors to keys and values than to attend to them as they are.
        head_size = mla.qk_nope_head_dim + mla.qk_rope_head_dim + mla.v_head_dim
        return len(self.size.attention_costs) * 2 * config.num_heads * head_size

    def _decode_attention_seconds(self, cost: AttentionCost) -> float:
        """Where many heads share one latent vector, even a decode can be bound by arithmetic."""
        return max(
            self._read_seconds(cost.bytes_per_token * self.kv_share), self._matmul_seconds(cost.operations_per_token)
        )
