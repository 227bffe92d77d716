// Applies the QK norm and RoPE to queries and keys in place, and writes keys and values to the KV cache.
#pragma once

#include "activations.h"
#include "pages.h"

namespace baton {
namespace {

void rms_norm(float* head, const float* weights, float eps, long head_dim) {
  const float factor = inverse_rms(head, head_dim, eps);
  for (long i = 0; i < head_dim; i += kLanes)
    store_partial(head + i, load_partial(head + i, head_dim - i) * factor * load_partial(weights + i, head_dim - i),
                  head_dim - i);
}

// `cos_sin` holds head_dim / 2 cosines, followed by as many sines.
void apply_rope(float* head, const float* cos_sin, long head_dim) {
  const long half = head_dim / 2;
  for (long i = 0; i < half; i += kLanes) {
    const long count = half - i;
    const Vec cos = load_partial(cos_sin + i, count);
    const Vec sin = load_partial(cos_sin + half + i, count);
    const Vec x1 = load_partial(head + i, count);
    const Vec x2 = load_partial(head + half + i, count);
    store_partial(head + i, x1 * cos - x2 * sin, count);
    store_partial(head + half + i, x2 * cos + x1 * sin, count);
  }
}

template <class T>
void store_token(const Pages<T>& pages, long position, const float* key, const float* value, long head_dim) {
  T keys[kMaxHeadDim], values[kMaxHeadDim];
  const long width = pages.width;
  const long slot = position % kStrip;
  for (long d = 0; d < width; d += kLanes) {
    narrow(keys + d, load_partial(key + d, head_dim - d));
    narrow(values + d, load_partial(value + d, head_dim - d));
  }
  T* const key_slot = pages.key_strip(position) + slot * kPack<T>;
  for (long d = 0; d < width; d += kPack<T>) __builtin_memcpy(key_slot + d * kStrip, keys + d, sizeof(T) * kPack<T>);
  T* const value_slot = pages.value_strip(position) + packed_index<T>(slot, 0, width);
  // Values are read in pairs, so the first of a pair clears the second: 0 times a stale NaN is NaN.
  if (kPack<T> == 2 && slot % 2 == 0) __builtin_memset(value_slot, 0, width * kPack<T> * sizeof(T));
  for (long d = 0; d < width; d++) value_slot[d * kPack<T>] = values[d];
}

void rotate_and_store(ThreadPool& threads, const KVCache& kv_cache, const AttentionArgs& args,
                      const float* cos_sin_cache, QKNorm norm) {
  const long head_dim = kv_cache.head_dim;
  const long queries_per_kv = kv_cache.num_heads / kv_cache.num_kv_heads;
  with_dtype_or_float8(kv_cache.dtype, [&]<class T>(T) {
    for_each_work_item(threads, kv_cache, args, kStrip, [&](const WorkItem& item, const WorkItem&) {
      const Pages<T> pages(kv_cache, args, *item.span, item.kv_head);
      for (long token = item.first; token < item.first + item.count; token++) {
        const long position = item.span->first_position + token;
        const float* cos_sin = cos_sin_cache + position * head_dim;
        float* const row = args.qkv + (item.span->first_row + token) * qkv_width(kv_cache);
        float* const key = row + (kv_cache.num_heads + item.kv_head) * head_dim;
        const auto norm_and_rope = [&](float* head, bool is_key) {
          if (norm.weights) rms_norm(head, norm.weights + is_key * head_dim, norm.eps, head_dim);
          apply_rope(head, cos_sin, head_dim);
        };
        for (long head = 0; head < queries_per_kv; head++)
          norm_and_rope(row + (item.kv_head * queries_per_kv + head) * head_dim, false);
        norm_and_rope(key, true);
        store_token(pages, position, key, key + kv_cache.num_kv_heads * head_dim, head_dim);
      }
    });
  });
}

}  // namespace
}  // namespace baton
