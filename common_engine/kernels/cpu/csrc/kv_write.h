// Applies the heads' norm and RoPE to queries and keys in place, and writes keys and values into their pages.
#pragma once

#include "operands.h"
#include "pages.h"

namespace baton {
namespace {

void normalize(float* head, const float* weights, float epsilon, long size) {
  const float factor = inverse_rms(head, size, epsilon);
  for (long i = 0; i < size; i += kLanes)
    store_some(head + i, load_some(head + i, size - i) * factor * load_some(weights + i, size - i), size - i);
}

// `angles` holds size / 2 cosines, then as many sines.
void rotate(float* head, const float* angles, long size) {
  const long half = size / 2;
  for (long i = 0; i < half; i += kLanes) {
    const long count = half - i;
    const Vec cos = load_some(angles + i, count), sin = load_some(angles + half + i, count);
    const Vec low = load_some(head + i, count), high = load_some(head + half + i, count);
    store_some(head + i, low * cos - high * sin, count);
    store_some(head + half + i, high * cos + low * sin, count);
  }
}

template <class T>
void store_token(const Pages<T>& pages, long position, const float* key, const float* value, long size) {
  T keys[kMaxHeadSize], values[kMaxHeadSize];
  const long width = pages.width, slot = position % kStrip;
  for (long d = 0; d < width; d += kLanes) {
    narrow(keys + d, load_some(key + d, size - d));
    narrow(values + d, load_some(value + d, size - d));
  }
  T* const key_slot = pages.key_strip(position) + slot * kPack<T>;
  for (long d = 0; d < width; d += kPack<T>) __builtin_memcpy(key_slot + d * kStrip, keys + d, sizeof(T) * kPack<T>);
  T* const value_slot = pages.value_strip(position) + packed_index<T>(slot, 0, width);
  // Values are read in pairs, so the first of a pair clears the second: 0 times a stale NaN is NaN.
  if (kPack<T> == 2 && slot % 2 == 0) __builtin_memset(value_slot, 0, width * kPack<T> * sizeof(T));
  for (long d = 0; d < width; d++) value_slot[d * kPack<T>] = values[d];
}

void rotate_and_store(ThreadPool& threads, const Pool& pool, const AttentionArgs& args, const float* rotary,
                      HeadNorm norm) {
  const long size = pool.head_size, group = pool.heads / pool.kv_heads;
  with_dtype_or_float8(pool.dtype, [&]<class T>(T) {
    for_each_piece(threads, pool, args, kStrip, [&](const Piece& piece, const Piece&) {
      const Pages<T> pages(pool, args, *piece.run, piece.kv_head);
      for (long token = piece.first; token < piece.first + piece.count; token++) {
        const long position = piece.run->first_position + token;
        const float* angles = rotary + position * size;
        float* const row = args.qkv + (piece.run->first_row + token) * qkv_width(pool);
        float* const key = row + (pool.heads + piece.kv_head) * size;
        const auto turn = [&](float* head, bool is_key) {
          if (norm.weights) normalize(head, norm.weights + is_key * size, norm.epsilon, size);
          rotate(head, angles, size);
        };
        for (long head = 0; head < group; head++) turn(row + (piece.kv_head * group + head) * size, false);
        turn(key, true);
        store_token(pages, position, key, key + pool.kv_heads * size, size);
      }
    });
  });
}

}  // namespace
}  // namespace baton
