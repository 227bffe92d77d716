// Paged attention. The query heads that share a KV head are rows of one tile, so that they read each page once.
//
// A strip that lies wholly behind the sliding window is never read, because its block may now belong to another
// sequence.
#pragma once

#include "elementwise.h"
#include "query_tile.h"
#include "workspace.h"

namespace baton {
namespace {

// Up to this many tiles of a prompt take each segment in turn, while it is in the CPU's cache.
constexpr long kMaxTilesPerSegment = 24;
// With fewer tiles than this, a copy of a segment in floats costs more than it saves.
constexpr long kMinTilesToWiden = 6;
// This bounds the memory for the outputs of segments that wait to be merged. It holds those of one decode token with a
// context of 128,000.
constexpr long kMaxSegmentOutputBytes = 32 << 20;

struct PositionRange {
  long first, end;  // `first` is the start of a strip.

  long first_segment() const { return first / kSegment; }
  long end_segment() const { return cdiv(end, kSegment); }
};

template <class T>
class PagedAttention {
 public:
  PagedAttention(const KVCache& kv_cache, View qkv, const Batch& batch, AttentionOptions options, float* out)
      : kv_cache_(kv_cache),
        qkv_(qkv),
        batch_(batch),
        options_(options),
        out_(out),
        queries_per_kv_(kv_cache.num_heads / kv_cache.num_kv_heads),
        width_(round_up(kv_cache.head_dim, kSlab)) {}

  void run(ThreadPool& threads) const {
    const long wanted_tasks = kTasksPerThread * threads.active_threads();
    // kTileRows tokens fill whole tiles, however many query heads share a KV head.
    const long num_smallest_items = qkv_.rows * kv_cache_.num_kv_heads / kTileRows;
    const long multiple = min_long(kMaxTilesPerSegment / queries_per_kv_, num_smallest_items / wanted_tasks);
    const WorkItems work = list_work_items(threads, batch_, kv_cache_.num_kv_heads, max_long(multiple, 1) * kTileRows);
    if (work.count < wanted_tasks && threads.active_threads() > 1 && suits_run_by_segment(work))
      run_by_segment(threads, work);
    else
      run_by_item(threads, work);
  }

 private:
  using Queries = QueryTile<Operand<T>>;
  using Strips = const T* [kSegmentStrips];

  void run_by_item(ThreadPool& threads, WorkItems work) const {
    Queries* all_tiles;
    float* all_copies;
    const long copy_size = 2 * kSegment * width_;
    partition_workspace(threads, ThreadPool::outer, [&](const auto& take) {
      take(all_tiles, threads.threads() * kMaxTilesPerSegment);
      take(all_copies, threads.threads() * copy_size);
    });
    parallel_for(threads, work.count, [&](long index, int thread) {
      const WorkItem& item = work.items[index];
      Queries* const tiles = all_tiles + thread * kMaxTilesPerSegment;
      for (long first_tile = 0; first_tile < count_tiles(item); first_tile += kMaxTilesPerSegment) {
        const long num_tiles = min_long(count_tiles(item) - first_tile, kMaxTilesPerSegment);
        for (long i = 0; i < num_tiles; i++) fill_tile(tiles[i], item, first_tile + i);
        attend_tiles(tiles, num_tiles, item, work.items[min_long(index + 1, work.count - 1)],
                     all_copies + thread * copy_size);
      }
    });
  }

  // `next` is the item that this thread will probably take after this one.
  void attend_tiles(Queries* tiles, long num_tiles, const WorkItem& item, const WorkItem& next, float* copy) const {
    const PositionRange range{range_of(tiles[0]).first, range_of(tiles[num_tiles - 1]).end};
    Segment<T> segment;
    for (long index = range.first_segment(); index < range.end_segment(); index++) {
      locate_strips(item, range, index, segment);
      Strips upcoming;
      const SegmentPrefetchers prefetchers = plan_prefetches(segment, item, range, next, upcoming);
      if constexpr (sizeof(T) < sizeof(Operand<T>)) {
        if (num_tiles >= kMinTilesToWiden) {
          attend_segment(tiles, num_tiles, widen_segment(segment, width_, copy), {{}, prefetchers.next_keys});
          continue;
        }
      }
      attend_segment(tiles, num_tiles, segment, prefetchers);
    }
    for (long i = 0; i < num_tiles; i++) tiles[i].finish();
  }

  template <class Stored>
  void attend_segment(Queries* tiles, long num_tiles, Segment<Stored> segment, SegmentPrefetchers prefetchers) const {
    for (long i = 0; i < num_tiles; i++) {
      if (!clip_to(range_of(tiles[i]), segment)) continue;
      tiles[i].attend(segment, {i == 0 ? prefetchers.values : StripPrefetcher{},
                                i == num_tiles - 1 ? prefetchers.next_keys : StripPrefetcher{}});
    }
  }

  // As in flash-decoding, the threads share out the segments of a few long contexts, and then merge their outputs.
  void run_by_segment(ThreadPool& threads, WorkItems work) const {
    long num_tiles = 0;
    for (long index = 0; index < work.count; index++) num_tiles += count_tiles(work.items[index]);
    Queries* tiles;
    const WorkItem** items;
    long* offsets;
    float* outputs;
    partition_workspace(threads, ThreadPool::outer, [&](const auto& take) {
      take(tiles, num_tiles);
      take(items, num_tiles);
      take(offsets, num_tiles + 1);
      take(outputs, count_output_floats(work));
    });
    offsets[0] = 0;
    for (long index = 0, tile = 0; index < work.count; index++) {
      for (long i = 0; i < count_tiles(work.items[index]); i++, tile++) {
        items[tile] = work.items + index;
        fill_tile(tiles[tile], *items[tile], i);
        offsets[tile + 1] = offsets[tile] + count_segments(range_of(tiles[tile]));
      }
    }
    const auto output_at = [&](long index) { return SegmentOutput(outputs + index * output_size(), width_); };
    parallel_for_ragged(threads, offsets, num_tiles, [&](long tile, long i) {
      const PositionRange range = range_of(tiles[tile]);
      Segment<T> segment;
      locate_strips(*items[tile], range, range.first_segment() + i, segment);
      const WorkItem& next = *items[min_long(tile + 1, num_tiles - 1)];
      Strips upcoming;
      tiles[tile].compute(segment, output_at(offsets[tile] + i),
                          plan_prefetches(segment, *items[tile], range, next, upcoming));
    });
    parallel_for(threads, num_tiles, [&](long tile, int) {
      for (long index = offsets[tile]; index < offsets[tile + 1]; index++) tiles[tile].merge(output_at(index));
      tiles[tile].finish();
    });
  }

  // A short context does not repay the second barrier.
  bool suits_run_by_segment(WorkItems work) const {
    bool has_long_context = false;
    for (long i = 0; i < work.count; i++)
      has_long_context |= range_of(work.items[i]).end - range_of(work.items[i]).first > 2 * kSegment;
    return has_long_context && count_output_floats(work) * long(sizeof(float)) <= kMaxSegmentOutputBytes;
  }

  long output_size() const { return kTileRows * SegmentOutput::floats_per_row(width_); }

  long count_output_floats(WorkItems work) const {
    long num_outputs = 0;
    for (long i = 0; i < work.count; i++)
      num_outputs += count_tiles(work.items[i]) * count_segments(range_of(work.items[i]));
    return num_outputs * output_size();
  }

  static long count_segments(PositionRange range) { return range.end_segment() - range.first_segment(); }
  long count_tiles(const WorkItem& item) const { return cdiv(item.count * queries_per_kv_, kTileRows); }

  PositionRange range_of(long shortest_seq_len, long longest_context_len) const {
    return {window_start(options_, shortest_seq_len) / kStrip * kStrip, longest_context_len};
  }
  PositionRange range_of(const Queries& tile) const {
    return range_of(tile.shortest_seq_len(), tile.longest_context_len());
  }
  PositionRange range_of(const WorkItem& item) const {
    const long position = item.span->first_position + item.first;
    const long last_row = item.span->first_row + item.first + item.count - 1;
    return range_of(position + 1, options_.context_lens ? options_.context_lens[last_row] : position + item.count);
  }

  // An item's queries are divided evenly among its tiles, because a short tile would run at a fraction of the speed.
  void fill_tile(Queries& tile, const WorkItem& item, long index) const {
    const long head_dim = kv_cache_.head_dim;
    const long num_queries = item.count * queries_per_kv_;
    const long num_tiles = count_tiles(item);
    tile.reset(head_dim, head_dim, kLog2E * kWidenScale<T> / __builtin_sqrtf(head_dim), kWidenScale<T>, options_);
    for (long query = index * num_queries / num_tiles; query < (index + 1) * num_queries / num_tiles; query++) {
      const long token = item.first + query / queries_per_kv_;
      const long head = item.kv_head * queries_per_kv_ + query % queries_per_kv_;
      const long row = item.span->first_row + token;
      const float* const sink = options_.sinks ? options_.sinks + head : nullptr;
      tile.add(row_of(qkv_, row) + head * head_dim, item.span->first_position + token + 1, sink,
               out_ + (row * kv_cache_.num_heads + head) * head_dim);
      if (options_.context_lens) tile.set_context_len(options_.context_lens[row]);
      if (options_.relative_bias)
        tile.set_relative_bias(options_.relative_bias + head * (2 * options_.max_distance + 1));
    }
  }

  // Cuts a segment down to the positions in a range, and returns whether any is left.
  template <class Stored>
  static bool clip_to(PositionRange range, Segment<Stored>& segment) {
    segment.length = min_long(kSegment, range.end - segment.start);
    segment.skipped = max_long(range.first - segment.start, 0);
    return segment.skipped < segment.length;
  }

  // Finds the strips of the segment with this index. Entries outside the range repeat the nearest strip.
  void locate_strips(const WorkItem& item, PositionRange range, long index, Segment<T>& segment) const {
    const Pages<T> pages(kv_cache_, batch_, *item.span, item.kv_head);
    segment.start = index * kSegment;
    clip_to(range, segment);
    for (long strip = 0; strip < kSegmentStrips; strip++)
      segment.keys[strip] = nearest_strip(pages, range, segment.start + strip * kStrip);
    segment.set_values(pages.page_size, width_);
  }

  // `upcoming` gets the keys that lie one segment ahead, which at the end of an item's range are the next item's first.
  SegmentPrefetchers plan_prefetches(const Segment<T>& segment, const WorkItem& item, PositionRange range,
                                     const WorkItem& next, Strips& upcoming) const {
    const Pages<T> pages(kv_cache_, batch_, *item.span, item.kv_head);
    const Pages<T> next_pages(kv_cache_, batch_, *next.span, next.kv_head);
    const PositionRange next_range = range_of(next);
    const long end = round_up(range.end, kStrip);
    const long first = segment.start + segment.skipped + min_long(kSegment, end - range.first);
    const long count = cdiv(segment.length - segment.skipped, kStrip);
    for (long i = 0; i < kSegmentStrips; i++) {
      const long position = first + min_long(i, count - 1) * kStrip;
      upcoming[i] = position < end ? pages.key_strip(position)
                                   : nearest_strip(next_pages, next_range, next_range.first + position - end);
    }
    return {StripPrefetcher(segment.values, cdiv(segment.length, kStrip), width_),
            StripPrefetcher(upcoming, count, width_)};
  }

  static const T* nearest_strip(const Pages<T>& pages, PositionRange range, long position) {
    return pages.key_strip(min_long(max_long(position, range.first), range.end - 1));
  }

  const KVCache& kv_cache_;
  View qkv_;
  const Batch& batch_;
  AttentionOptions options_;
  float* out_;
  long queries_per_kv_, width_;
};

void attend(ThreadPool& threads, const KVCache& kv_cache, View qkv, const Batch& batch, AttentionOptions options,
            float* out) {
  with_dtype_or_float8(kv_cache.dtype,
                       [&]<class T>(T) { PagedAttention<T>(kv_cache, qkv, batch, options, out).run(threads); });
}

}  // namespace
}  // namespace baton
