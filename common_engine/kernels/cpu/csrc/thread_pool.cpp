#include "thread_pool.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "core_share.h"

namespace baton {
namespace {

constexpr size_t kCacheLine = 64;
constexpr int kSpinsBeforeYield = 256;
// This is longer than the pause between two steps, so workers sleep only when the engine is idle.
constexpr auto kAwakeTime = std::chrono::milliseconds(2);

void relax(int spins) {
  if (spins >= kSpinsBeforeYield) return std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// One thread's range of a job's tasks. Both ends sit in one word, so claiming a task needs no lock.
struct alignas(kCacheLine) TaskRange {
  std::atomic<uint64_t> bounds{0};

  void assign(uint64_t begin, uint64_t end) { bounds.store(end << 32 | begin, std::memory_order_release); }

  // The owner takes from the front, so it streams through memory; others steal from the back.
  long claim(bool owner) {
    uint64_t seen = bounds.load(std::memory_order_relaxed);
    while (true) {
      const uint32_t begin = seen;
      const uint32_t end = seen >> 32;
      if (begin >= end) return -1;
      const uint64_t rest = owner ? seen + 1 : seen - (uint64_t{1} << 32);
      if (bounds.compare_exchange_weak(seen, rest, std::memory_order_acquire)) return owner ? begin : end - 1;
    }
  }
};

}  // namespace

struct ThreadPool::State {
  std::vector<TaskRange> ranges;
  std::vector<std::thread> workers;
  std::optional<CoreShare> share;  // Only the calling thread uses this.
  struct {
    std::unique_ptr<char[]> data;
    size_t bytes = 0;
  } workspaces[2];

  // These are read only after a successful claim, which proves that the job is still running.
  Task task = nullptr;
  const void* context = nullptr;
  std::atomic<int> num_ranges{1};

  alignas(kCacheLine) std::atomic<long> unfinished{0};
  alignas(kCacheLine) std::atomic<uint64_t> job{0};
  std::atomic<int> sleepers{0};
  std::atomic<int> num_active;  // The threads from this one on are parked, as their cores are another process's.
  std::atomic<bool> stopping{false};
  std::mutex mutex;
  std::condition_variable wake, unpark;

  State(int threads, std::optional<CoreShare> share) : ranges(threads), share(share), num_active(threads) {}

  void start_workers() {
    for (size_t thread = 1; thread < ranges.size(); thread++) workers.emplace_back(&State::work, this, thread);
  }

  ~State() {
    stopping = true;
    set_active(ranges.size());
    wake_workers();
    for (auto& worker : workers) worker.join();
  }

  void wake_workers() {
    job++;
    if (sleepers == 0) return;
    std::lock_guard lock(mutex);
    wake.notify_all();
  }

  void set_active(int threads) {
    if (threads == num_active) return;
    std::lock_guard lock(mutex);
    num_active = threads;
    unpark.notify_all();
  }

  int update_active() {
    if (share) set_active(share->claim_threads());
    return num_active;
  }

  // This is asked before every task, so a borrowed core goes back within one. The others steal what its thread leaves.
  bool may_run(int thread) { return thread < (thread == 0 ? update_active() : num_active.load()); }

  void drain(int thread) {
    const int count = num_ranges.load(std::memory_order_relaxed);
    long finished = 0;
    for (int offset = 0; offset < count; offset++) {
      TaskRange& range = ranges[(thread + offset) % count];
      for (long index; may_run(thread) && (index = range.claim(offset == 0)) >= 0; finished++)
        task(context, index, thread);
    }
    if (finished) unfinished.fetch_sub(finished, std::memory_order_release);
  }

  void await_job(uint64_t last) {
    const auto sleep_at = std::chrono::steady_clock::now() + kAwakeTime;
    for (int spins = 0; job == last; spins++) {
      relax(spins);
      if (spins < kSpinsBeforeYield || std::chrono::steady_clock::now() < sleep_at) continue;
      std::unique_lock lock(mutex);
      sleepers++;
      wake.wait(lock, [&] { return job != last; });
      sleepers--;
    }
  }

  void park(int thread) {
    std::unique_lock lock(mutex);
    unpark.wait(lock, [&] { return thread < num_active; });
  }

  void work(int thread) {
    for (uint64_t seen = job; !stopping; seen = job) {
      drain(thread);
      may_run(thread) ? await_job(seen) : park(thread);
    }
  }
};

ThreadPool::ThreadPool(int threads) {
  auto state = std::make_unique<State>(threads, std::nullopt);
  state->start_workers();
  state_ = state.release();
}

ThreadPool::ThreadPool(const CoreShare& share) {
  auto state = std::make_unique<State>(share.max_threads(), share);
  state->start_workers();
  state_ = state.release();
}

ThreadPool::~ThreadPool() { delete state_; }

int ThreadPool::threads() const { return state_->ranges.size(); }

int ThreadPool::active_threads() { return state_->update_active(); }

void ThreadPool::run(long count, Task task, const void* context) {
  State& state = *state_;
  const long ranges = active_threads();
  if (count <= 1 || ranges == 1) {
    for (long index = 0; index < count; index++) {
      state.update_active();  // A long job must not make this process look idle.
      task(context, index, 0);
    }
    return;
  }
  state.num_ranges.store(ranges, std::memory_order_relaxed);
  state.task = task;
  state.context = context;
  state.unfinished.store(count, std::memory_order_relaxed);
  for (long i = 0; i < ranges; i++) state.ranges[i].assign(count * i / ranges, count * (i + 1) / ranges);
  state.wake_workers();
  state.drain(0);
  // This waits for tasks and not for threads, so an idle worker that the OS has descheduled delays nothing.
  for (int spins = 0; state.unfinished.load(std::memory_order_acquire); spins += spins < kSpinsBeforeYield)
    relax(spins);
}

char* ThreadPool::workspace(size_t bytes, Level level) {
  auto& space = state_->workspaces[level];
  if (bytes > space.bytes) {
    space.data.reset(new char[bytes + kCacheLine]);
    space.bytes = bytes;
  }
  return space.data.get() + -reinterpret_cast<uintptr_t>(space.data.get()) % kCacheLine;
}

}  // namespace baton
