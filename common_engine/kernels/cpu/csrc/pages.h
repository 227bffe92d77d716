// Finds a sequence's keys and values in the pool.
#pragma once

#include "packing.h"

namespace baton {
namespace {

// A page is cut into strips of this many positions, each laid out as a product's right operand:
// keys as [width / kPack][kStrip][kPack], and values as [kStrip / kPack][width][kPack].
constexpr int kStrip = kSlab;
// Attention takes the context in segments of this many positions.
constexpr int kSegment = 256;
constexpr int kSegmentStrips = kSegment / kStrip;
constexpr int kMaxHeadSize = 256;

long qkv_width(const Pool& pool) { return (pool.heads + 2 * pool.kv_heads) * pool.head_size; }

// One KV head of one layer of one sequence.
template <class T>
struct Pages {
  const long width, block_size, page_size, block_stride;
  T* const base;
  const int32_t* const table;

  Pages(const Pool& pool, const AttentionArgs& args, const Run& run, long kv_head)
      : width(round_up(pool.head_size, kSlab)),
        block_size(pool.block_size),
        page_size(block_size * width),
        block_stride(pool.kv_heads * pool.layers * 2 * page_size),
        base(static_cast<T*>(pool.data) + (kv_head * pool.layers + args.layer) * 2 * page_size),
        table(args.block_tables + run.table_offset) {}

  T* key_strip(uint32_t position) const {
    const uint32_t block = position / uint32_t(block_size), slot = position % uint32_t(block_size);
    return base + table[block] * block_stride + slot / kStrip * kStrip * width;
  }

  T* value_strip(uint32_t position) const { return key_strip(position) + page_size; }
};

// A few consecutive tokens of a run, for one KV head: the unit of work that threads share.
struct Piece {
  const Run* run;
  long kv_head, first, count;  // `first` counts from the start of the run
};

// Lists the pieces in the workspace, cutting runs at multiples of `tokens` positions.
// A KV head's pieces are neighbours, so that a thread finds its pages in cache. With each comes the
// one that its thread is likely to take next.
template <class Function>
void for_each_piece(ThreadPool& threads, const Pool& pool, const AttentionArgs& args, long tokens,
                    const Function& function) {
  long bound = 0;
  for (long i = 0; i < args.run_count; i++) bound += pool.kv_heads * (args.runs[i].rows / tokens + 2);
  Piece* const pieces = reinterpret_cast<Piece*>(threads.workspace(bound * sizeof(Piece)));
  long total = 0;
  for (long kv_head = 0; kv_head < pool.kv_heads; kv_head++) {
    for (const Run* run = args.runs; run < args.runs + args.run_count; run++) {
      for (long first = 0, count; first < run->rows; first += count) {
        count = lesser(run->rows - first, tokens - (run->first_position + first) % tokens);
        pieces[total++] = {run, kv_head, first, count};
      }
    }
  }
  parallel_for(threads, total, [&](long index, int) { function(pieces[index], pieces[lesser(index + 1, total - 1)]); });
}

}  // namespace
}  // namespace baton
