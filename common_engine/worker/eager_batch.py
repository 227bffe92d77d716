"""Uploads the inputs of a step that is not replayed from a graph."""

from dataclasses import replace

import numpy as np
import torch

from common_engine.distributed.device import Device
from common_engine.kernels.interface import AttentionMetadata
from common_engine.layers.forward_batch import EncoderDecoderBatch, ForwardBatch, MediaEmbeddings
from common_engine.worker.input_batch import InputBatch, attention_spans, flat_tables, max_query_len, recurrent_spans
from common_engine.worker.prompt_inputs import Int32Array, MediaInputs, PromptInputs, row_positions


class EagerBatchBuilder:
    def __init__(self, device: Device, dtype: str, block_size: int, input_hidden_size: int | None) -> None:
        self._upload = device.upload
        self._dtype = getattr(torch, dtype)
        self._block_size = block_size
        self._input_hidden_size = input_hidden_size

    def build(self, inputs: InputBatch) -> ForwardBatch:
        input_ids = self._upload(inputs.input_ids)
        block_tables = self._upload(flat_tables(inputs))
        group_spans = attention_spans(inputs, inputs.spans) + recurrent_spans(inputs)
        attn_metadata = self._attention_metadata(group_spans, block_tables)
        output_indices = None
        output_attn_metadata = attn_metadata
        if inputs.outputs:
            output_rows, output_spans = inputs.outputs
            output_indices = self._upload(output_rows)
            output_attn_metadata = self._attention_metadata(attention_spans(inputs, output_spans), block_tables)
        hidden_states = None
        if self._input_hidden_size is not None:
            hidden_states = input_ids.new_zeros(len(input_ids), self._input_hidden_size, dtype=torch.float32)
        prompts = inputs.prompts
        batch = ForwardBatch(
            input_ids=input_ids,
            lora_indices=self._upload(inputs.lora_indices),
            attn_metadata=attn_metadata,
            output_indices=output_indices,
            output_attn_metadata=output_attn_metadata,
            hidden_states=hidden_states,
            context_lens=self._upload_optional(prompts.context_lens),
            token_type_ids=self._upload_optional(prompts.token_type_ids),
            mrope_positions=self._upload_optional(prompts.mrope_positions),
        )
        if prompts.encoder_extents is not None:
            return replace(batch, encoder_decoder=self._split_encoder_and_decoder(inputs, prompts.encoder_extents))
        return replace(batch, media=self._upload_media(prompts.media)) if prompts.media else batch

    def _upload_optional(self, array: Int32Array | None) -> torch.Tensor | None:
        return None if array is None else self._upload(array)

    def _upload_media(self, media: MediaInputs) -> MediaEmbeddings:
        return MediaEmbeddings(
            self._upload(media.rows).long(), self._upload(media.embeddings).view(self._dtype).float()
        )

    def _attention_metadata(self, group_spans: list[Int32Array], block_tables: torch.Tensor) -> list[AttentionMetadata]:
        return [AttentionMetadata(self._upload(spans), block_tables, max_query_len(spans)) for spans in group_spans]

    def _split_encoder_and_decoder(self, inputs: InputBatch, extents: Int32Array) -> EncoderDecoderBatch:
        _, lengths, first_positions, table_offsets = inputs.spans.T
        encoder_lens, decoder_starts = extents.T
        positions = row_positions(inputs.spans)
        zeros = np.zeros_like(lengths)

        encoder_rows = np.flatnonzero(positions < encoder_lens.repeat(lengths))
        encoder_lengths = np.where(first_positions == 0, encoder_lens, 0)
        encoder_spans = _packed_spans(encoder_lengths, zeros, table_offsets)
        media = inputs.prompts.media
        if media:
            media = media._replace(rows=np.searchsorted(encoder_rows, media.rows).astype(np.int32))
        encoder_prompts = PromptInputs(media=media, context_lens=encoder_lens.repeat(encoder_lengths))

        # The decoder counts positions from its own first token, and its blocks follow the encoder's in each table.
        decoder_rows = np.flatnonzero(positions >= decoder_starts.repeat(lengths))
        decoder_lengths = lengths - np.maximum(decoder_starts - first_positions, 0)
        decoder_positions = np.maximum(first_positions - decoder_starts, 0)
        decoder_offsets = table_offsets + decoder_starts // self._block_size
        decoder_spans = _packed_spans(decoder_lengths, decoder_positions, decoder_offsets)
        cross_spans = _packed_spans(decoder_lengths, zeros, table_offsets)
        cross_prompts = PromptInputs(context_lens=encoder_lens.repeat(decoder_lengths))

        def part(rows: Int32Array, spans: Int32Array, prompts: PromptInputs) -> ForwardBatch:
            selected = replace(inputs, input_ids=inputs.input_ids[rows], lora_indices=inputs.lora_indices[rows])
            return self.build(replace(selected, spans=spans, outputs=None, prompts=prompts))

        return EncoderDecoderBatch(
            encoder=part(encoder_rows.astype(np.int32), encoder_spans, encoder_prompts),
            decoder=part(decoder_rows.astype(np.int32), decoder_spans, PromptInputs()),
            cross_attention=part(decoder_rows.astype(np.int32), cross_spans, cross_prompts),
            decoder_rows=self._upload(decoder_rows),
        )


def _packed_spans(lengths: Int32Array, first_positions: Int32Array, table_offsets: Int32Array) -> Int32Array:
    """Returns spans that lie end to end, without the empty ones."""
    first_rows = lengths.cumsum() - lengths
    spans: Int32Array = np.stack([first_rows, lengths, first_positions, table_offsets], axis=1).astype(np.int32)
    return spans[lengths > 0]
