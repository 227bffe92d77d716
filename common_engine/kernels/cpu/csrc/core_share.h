// Lets the processes on one machine use each other's cores while those are idle.
//
// They all map one table, in which each has a slot. A process that runs kernels keeps writing the time to its slot, so
// one that is idle, frozen or dead frees its cores without having to do anything.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstdlib>

namespace baton {

// Its memory starts as zeros, which is an empty table.
struct CoreTable {
  static constexpr int kMaxSlots = 1024;

  struct alignas(64) Slot {
    std::atomic<int64_t> busy_at_ns;
    std::atomic<int> own_threads;
  };

  std::atomic<int> num_slots;
  Slot slots[kMaxSlots];
};

class CoreShare {
 public:
  // The process always gets `own_threads`. `num_cores` is what all the processes of the table have together.
  CoreShare(CoreTable* table, int slot, int own_threads, int num_cores)
      : table_(table), slot_(slot), own_threads_(own_threads), num_cores_(num_cores) {
    table->slots[slot].own_threads = own_threads;
    int num_slots = table->num_slots;
    while (num_slots <= slot) table->num_slots.compare_exchange_weak(num_slots, slot + 1);
  }

  int max_threads() const { return std::max(own_threads_, num_cores_); }

  // Marks this process as busy, and returns how many threads it may run now.
  int claim_threads() {
    const int64_t now_ns = std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
    if (now_ns - checked_at_ns_ >= kCheckNs) {
      checked_at_ns_ = now_ns;
      table_->slots[slot_].busy_at_ns.store(now_ns, std::memory_order_relaxed);
      threads_ = own_threads_ + borrowed_threads(now_ns);
    }
    return threads_;
  }

 private:
  static constexpr int64_t kCheckNs = 200'000;
  // This is longer than the pause between two steps.
  static constexpr int64_t kIdleNs = 10'000'000;

  // The cores that no busy process owns are divided evenly among the busy ones.
  int borrowed_threads(int64_t now_ns) const {
    int spare_cores = num_cores_ - own_threads_;
    int num_busy = 1;
    int rank = 0;
    const int num_slots = std::min(table_->num_slots.load(), CoreTable::kMaxSlots);
    for (int slot = 0; slot < num_slots; slot++) {
      const CoreTable::Slot& other = table_->slots[slot];
      // A time from before the machine restarted may lie in the future.
      if (slot == slot_ || std::abs(now_ns - other.busy_at_ns) > kIdleNs) continue;
      spare_cores -= other.own_threads;
      num_busy++;
      rank += slot < slot_;
    }
    return (std::max(spare_cores, 0) + rank) / num_busy;
  }

  CoreTable* table_;
  int slot_, own_threads_, num_cores_;
  int64_t checked_at_ns_ = -kCheckNs;
  int threads_ = 0;
};

}  // namespace baton
