// Applies the QK norm and RoPE to queries and keys in place, and writes keys and values to the KV cache.
#pragma once

#include "elementwise.h"
#include "pages.h"

namespace baton {
namespace {

void rms_norm(float* head, const float* weights, float eps, long head_dim) {
  const float factor = inverse_rms(head, head_dim, eps);
  for (long i = 0; i < head_dim; i += kLanes)
    store_partial(head + i, load_partial(head + i, head_dim - i) * factor * load_partial(weights + i, head_dim - i),
                  head_dim - i);
}

// Returns a token's cosines and sines. Under multi-axis RoPE they may come from several rows of the table, and are then
// gathered in `buffer`.
const float* cos_sin_of(RopeTable rope, long row, long position, float* buffer) {
  if (!rope.mrope_positions) return rope.cos_sin + position * rope.rotary_dim;
  const int32_t* const positions = rope.mrope_positions + 3 * row;
  if (positions[0] == positions[1] && positions[0] == positions[2])
    return rope.cos_sin + positions[0] * rope.rotary_dim;
  const long half = rope.rotary_dim / 2;
  for (long i = 0; i < half; i++) {
    const float* const table_row = rope.cos_sin + positions[rope.mrope_axes[i]] * rope.rotary_dim;
    buffer[i] = table_row[i];
    buffer[half + i] = table_row[half + i];
  }
  return buffer;
}

void apply_rope(float* head, RopeTable rope, const float* cos_sin) {
  const long half = rope.rotary_dim / 2;
  for (long i = 0; i < half; i += kLanes) {
    const long count = half - i;
    const Vec cos = load_partial(cos_sin + i, count);
    const Vec sin = load_partial(cos_sin + half + i, count) * (rope.inverse ? -1.f : 1.f);
    const Vec x1 = load_partial(head + i, count);
    const Vec x2 = load_partial(head + half + i, count);
    store_partial(head + i, x1 * cos - x2 * sin, count);
    store_partial(head + half + i, x2 * cos + x1 * sin, count);
  }
}

template <class T>
void store_token(const Pages<T>& pages, long position, const float* key, const float* value, long head_dim,
                 const QKOptions& options) {
  T keys[kMaxHeadDim], values[kMaxHeadDim];
  const long width = pages.width;
  const long slot = position % kStrip;
  for (long d = 0; d < width; d += kLanes) {
    narrow(keys + d, load_partial(key + d, head_dim - d) * options.key_factor);
    narrow(values + d, load_partial(value + d, head_dim - d) * options.value_factor);
  }
  put_key(pages.key_strip(position), slot, keys, width);
  put_value(pages.value_strip(position), slot, values, width);
}

// Calls function(span, kv_head, row, position) for every token and KV head. One thread writes all of a strip.
template <class Function>
void for_each_token(ThreadPool& threads, const Batch& batch, long num_kv_heads, const Function& function) {
  for_each_work_item(threads, batch, num_kv_heads, kStrip, [&](const WorkItem& item, int) {
    for (long token = item.first; token < item.first + item.count; token++)
      function(*item.span, item.kv_head, item.span->first_row + token, item.span->first_position + token);
  });
}

void rotate(ThreadPool& threads, View x, long head_dim, const Batch& batch, RopeTable rope, long position_step) {
  for_each_token(threads, batch, 1, [&](const Span&, long, long row, long position) {
    const float* const cos_sin = rope.cos_sin + (position - position % position_step) * rope.rotary_dim;
    for (long column = 0; column < x.columns; column += head_dim) apply_rope(row_of(x, row) + column, rope, cos_sin);
  });
}

void rotate_and_store(ThreadPool& threads, const KVCache& kv_cache, View qkv, const Batch& batch, RopeTable rope,
                      QKOptions options) {
  const long head_dim = kv_cache.head_dim;
  const long query_size = kv_cache.num_heads / kv_cache.num_kv_heads * head_dim;
  with_dtype_or_float8(kv_cache.dtype, [&]<class T>(T) {
    for_each_token(threads, batch, kv_cache.num_kv_heads, [&](const Span& span, long kv_head, long row, long position) {
      float buffer[kMaxHeadDim];
      const float* const cos_sin = cos_sin_of(rope, row, position, buffer);
      const auto norm_and_rope = [&](float* head, bool is_key) {
        if (options.norm_weights) rms_norm(head, options.norm_weights + is_key * head_dim, options.eps, head_dim);
        apply_rope(head, rope, cos_sin);
      };
      float* const queries = row_of(qkv, row) + kv_head * query_size;
      for (long column = 0; column < query_size; column += head_dim) norm_and_rope(queries + column, false);
      const float scale = options.query_scale * (options.position_scales ? options.position_scales[position] : 1);
      if (scale != 1)
        for (long column = 0; column < query_size; column++) queries[column] *= scale;
      float* const key = row_of(qkv, row) + (kv_cache.num_heads + kv_head) * head_dim;
      norm_and_rope(key, true);
      const float* const value = key + kv_cache.num_kv_heads * head_dim;
      store_token(Pages<T>(kv_cache, batch, span, kv_head), position, key, value, head_dim, options);
    });
  });
}

void store_latent(ThreadPool& threads, const LatentCache& cache, View entries, const Batch& batch, long first_column) {
  with_dtype_or_float8(cache.dtype, [&]<class T>(T) {
    for_each_token(threads, batch, 1, [&](const Span& span, long, long row, long position) {
      if ((position + 1) % cache.compress_ratio) return;
      T* const stored = LatentRows<T>(cache, batch, span).row(position / cache.compress_ratio) + first_column;
      for (long d = 0; d < entries.columns; d += kLanes) narrow(stored + d, load(row_of(entries, row) + d));
    });
  });
}

}  // namespace
}  // namespace baton
