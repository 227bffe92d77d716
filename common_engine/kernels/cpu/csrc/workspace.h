// Helpers for kernels that have several parallel phases, and keep arrays in the pool's workspace between them.
#pragma once

#include "simd.h"

namespace baton {
namespace {

// Divides a workspace into arrays. `lay_out` is called twice, the first time only to add up their sizes.
template <class LayOut>
void partition_workspace(ThreadPool& threads, ThreadPool::Level level, const LayOut& lay_out) {
  uintptr_t next = 0;
  const auto take = [&]<class T>(T*& array, long count) {
    array = reinterpret_cast<T*>(next);
    next += round_up(count * sizeof(T), kCacheLine);
  };
  lay_out(take);
  next = reinterpret_cast<uintptr_t>(threads.workspace(next, level));
  lay_out(take);
}

// Calls function(list, index) for every item of several lists, in one parallel loop. `offsets` has the first item of
// each list, followed by the total number of items.
template <class Function>
void parallel_for_ragged(ThreadPool& threads, const long* offsets, long num_lists, const Function& function) {
  parallel_for(threads, offsets[num_lists], [&](long item, int) {
    long low = 0;
    for (long high = num_lists; high - low > 1;) (offsets[(low + high) / 2] <= item ? low : high) = (low + high) / 2;
    function(low, item - offsets[low]);
  });
}

}  // namespace
}  // namespace baton
