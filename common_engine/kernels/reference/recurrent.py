"""The kernels that keep a recurrent state, in plain torch: convolutions, scans and the compression of KV."""

import torch
from torch.nn import functional

from common_engine.kernels.interface import AttentionMetadata, ScanParams
from common_engine.kernels.reference.elementwise import each_span
from common_engine.kv_cache.page_layout import StateLayout

_L2_NORM_EPS = 1e-6


class ReferenceRecurrent:
    def __init__(self, layout: StateLayout, kv_cache: torch.Tensor) -> None:
        self._layout = layout
        pages = kv_cache.view(torch.float32).view(-1, layout.num_slices, layout.num_layers, layout.page_stride)
        pages = pages.permute(2, 0, 1, 3)
        conv_shape = torch.Size((layout.conv_kernel_size - 1, layout.num_channels))
        conv_inputs = pages[..., layout.conv_offset : layout.conv_offset + conv_shape.numel()]
        # These are [layer, block, tap, slice, channel] and [layer, block, slice, head, state_size, head_dim].
        self._conv_inputs = conv_inputs.unflatten(-1, conv_shape).transpose(2, 3)
        self._states = pages[..., : layout.conv_offset].unflatten(-1, (-1, layout.state_size, layout.head_dim))

    def conv(
        self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, layer: int, metadata: AttentionMetadata
    ) -> torch.Tensor:
        out = x.new_empty(x.shape)
        stored = self._conv_inputs[layer]
        for rows, positions, table in each_span(metadata):
            earlier = stored[table[0]] if positions[0] else torch.zeros_like(stored[0])
            inputs = torch.cat((earlier.flatten(1), x[rows]))
            out[rows] = functional.silu((inputs.unfold(0, len(weight), 1) * weight.T).sum(dim=-1) + bias)
            for token, block in enumerate(table[1 : 1 + len(positions)].tolist()):
                if block >= 0:
                    stored[block] = inputs[token + 1 : token + len(weight)].view_as(earlier)
        return out

    def scan(
        self,
        qkv: torch.Tensor,
        dt: torch.Tensor,
        beta: torch.Tensor | None,
        params: ScanParams,
        layer: int,
        metadata: AttentionMetadata,
    ) -> torch.Tensor:
        queries, keys, values = self._split_heads(qkv)
        if beta is not None:
            queries = _unit_length(queries) / self._layout.state_size**0.5
            keys = _unit_length(keys)
        time_steps = functional.softplus(dt + params.dt_bias).clamp(*params.dt_limit)
        decays = (time_steps * params.A).exp()
        out = values * params.D[:, None]
        stored = self._states[layer]
        for rows, positions, table in each_span(metadata):
            state = (stored[table[0]] if positions[0] else torch.zeros_like(stored[0])).flatten(0, 1)
            for row, block in enumerate(table[1 : 1 + len(positions)].tolist(), start=rows.start):
                state = state * decays[row, :, None, None]
                if beta is None:
                    update = values[row] * time_steps[row, :, None]
                else:
                    recalled = (keys[row, :, :, None] * state).sum(dim=1)
                    update = (values[row] - recalled) * beta[row, :, None].sigmoid()
                state = state + keys[row, :, :, None] * update[:, None]
                out[row] += (queries[row, :, :, None] * state).sum(dim=1)
                if block >= 0:
                    stored[block] = state.view_as(stored[block])
        return out.flatten(1)

    def selective_scan(
        self,
        x: torch.Tensor,
        dt: torch.Tensor,
        bc: torch.Tensor,
        A: torch.Tensor,
        D: torch.Tensor,
        layer: int,
        metadata: AttentionMetadata,
    ) -> torch.Tensor:
        values = x.unflatten(1, (len(A), 1, -1))
        time_steps = functional.softplus(dt).view_as(values)
        b, c = bc[..., None].chunk(2, dim=1)
        out = x * D
        stored = self._states[layer]
        for rows, positions, table in each_span(metadata):
            state = (stored[table[0]] if positions[0] else torch.zeros_like(stored[0])).flatten(0, 1)
            for row, block in enumerate(table[1 : 1 + len(positions)].tolist(), start=rows.start):
                state = (time_steps[row] * A).exp() * state + time_steps[row] * values[row] * b[row]
                out[row] += (c[row] * state).sum(dim=1).flatten()
                if block >= 0:
                    stored[block] = state.view_as(stored[block])
        return out

    def _split_heads(self, qkv: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Returns the query, the key and the value of every head, each as [num_tokens, num_heads, size]."""
        layout = self._layout
        groups = qkv.unflatten(1, (layout.num_slices * layout.num_groups, -1))
        queries, keys, values = groups.tensor_split((layout.state_size, 2 * layout.state_size), dim=2)
        heads_per_group = layout.num_heads // layout.num_groups
        return (
            queries.repeat_interleave(heads_per_group, dim=1),
            keys.repeat_interleave(heads_per_group, dim=1),
            values.reshape(len(qkv), -1, layout.head_dim),
        )


def compress(
    kv_gate: torch.Tensor, position_bias: torch.Tensor, head_dim: int, states: torch.Tensor, metadata: AttentionMetadata
) -> torch.Tensor:
    compress_ratio, width = position_bias.shape
    out = kv_gate.new_empty(len(kv_gate), head_dim)
    empty = torch.tensor([[-torch.inf], [0], [0]]).expand(3, width)
    for rows, positions, table in each_span(metadata):
        state = states[table[0]].view(3, width) if positions[0] else empty
        for token, position in enumerate(positions.tolist()):
            if position % compress_ratio == 0:
                # Where groups overlap, the first half of the columns carries on as the second half of the new group.
                state = torch.cat((empty[:, :head_dim], state[:, : width - head_dim]), dim=1)
            values, gates = kv_gate[rows.start + token].chunk(2)
            gates = gates + position_bias[position % compress_ratio]
            maximum = torch.maximum(state[0], gates)
            total, weighted_sum = state[1:] * (state[0] - maximum).exp()
            weights = (gates - maximum).exp()
            state = torch.stack((maximum, total + weights, weighted_sum + weights * values))
            out[rows.start + token] = (state[2] / state[1])[-head_dim:]
            if table[1 + token] >= 0:
                states[table[1 + token]] = state.flatten()
    return out


def _unit_length(x: torch.Tensor) -> torch.Tensor:
    return x * (x.square().sum(dim=-1, keepdim=True) + _L2_NORM_EPS).rsqrt()
