// Several products at once, each on its own rows and weights: a layer's experts, or its adapters.
#pragma once

#include "linear.h"

namespace baton {
namespace {

// Hands out a workspace in pieces. `lay_out` is called twice, the first time only to add up the sizes.
template <class LayOut>
void carve(ThreadPool& threads, ThreadPool::Level level, const LayOut& lay_out) {
  uintptr_t next = 0;
  const auto take = [&]<class T>(T*& piece, long count) {
    piece = reinterpret_cast<T*>(next);
    next += round_up(count * sizeof(T), kCacheLine);
  };
  lay_out(take);
  next = reinterpret_cast<uintptr_t>(threads.workspace(next, level));
  lay_out(take);
}

// Lists the items by their keys, leaving out those below 0. Key k's are members[starts[k]] to members[starts[k + 1]].
template <class KeyOf>
void sort_by_key(long items, long keys, const KeyOf& key_of, int32_t* starts, int32_t* members) {
  for (long key = 0; key <= keys; key++) starts[key] = 0;
  for (long item = 0; item < items; item++)
    if (key_of(item) >= 0) starts[key_of(item)]++;
  for (long key = 0; key < keys; key++) starts[key + 1] += starts[key];
  for (long item = items - 1; item >= 0; item--)
    if (key_of(item) >= 0) members[--starts[key_of(item)]] = item;
}

// Shares out pieces of several wholes as one job. `firsts` has each whole's first piece, and then their number.
template <class Function>
void for_each_piece_of(ThreadPool& threads, const long* firsts, long wholes, const Function& function) {
  parallel_for(threads, firsts[wholes], [&](long piece, int) {
    long low = 0;
    for (long high = wholes; high - low > 1;) (firsts[(low + high) / 2] <= piece ? low : high) = (low + high) / 2;
    function(low, piece - firsts[low]);
  });
}

// Their weights are of one type. The threads meet twice, however many the products are.
void run_products(ThreadPool& threads, const Job* jobs, long count) {
  if (count == 0) return;
  with_weight_type(jobs->matrix, [&]<class T>(T) {
    Product<T>* products;
    long *tiles, *tasks, bytes = 0;
    char* scratch;
    for (long i = 0; i < count; i++) bytes += Product<T>::scratch_bytes(jobs[i]);
    carve(threads, ThreadPool::inner, [&](const auto& take) {
      take(products, count), take(tiles, count + 1), take(tasks, count + 1), take(scratch, bytes);
    });
    tiles[0] = tasks[0] = 0;
    for (long i = 0; i < count; scratch += Product<T>::scratch_bytes(jobs[i++])) {
      products[i] = Product<T>(jobs[i], scratch, ceil_div(threads.threads(), count));
      tiles[i + 1] = tiles[i] + products[i].tiles();
      tasks[i + 1] = tasks[i] + products[i].tasks();
    }
    for_each_piece_of(threads, tiles, count, [&](long i, long tile) { products[i].prepare(tile); });
    for_each_piece_of(threads, tasks, count, [&](long i, long task) { products[i].run(task); });
  });
}

}  // namespace
}  // namespace baton
