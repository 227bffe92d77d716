#include "thread_pool.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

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
  struct {
    std::unique_ptr<char[]> data;
    size_t bytes = 0;
  } workspaces[2];

  // These are read only after a successful claim, which proves that the job is still running.
  Task task = nullptr;
  const void* context = nullptr;

  alignas(kCacheLine) std::atomic<long> unfinished{0};
  alignas(kCacheLine) std::atomic<uint64_t> job{0};
  std::atomic<int> sleepers{0};
  std::atomic<bool> stopping{false};
  std::mutex mutex;
  std::condition_variable wake;

  explicit State(int threads) : ranges(threads) {}

  ~State() {
    stopping = true;
    wake_workers();
    for (auto& worker : workers) worker.join();
  }

  void wake_workers() {
    job++;
    if (sleepers == 0) return;
    std::lock_guard lock(mutex);
    wake.notify_all();
  }

  void drain(int thread) {
    long finished = 0;
    for (size_t offset = 0; offset < ranges.size(); offset++) {
      TaskRange& range = ranges[(thread + offset) % ranges.size()];
      for (long index; (index = range.claim(offset == 0)) >= 0; finished++) task(context, index, thread);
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

  void work(int thread) {
    for (uint64_t seen = job; !stopping; seen = job) {
      drain(thread);
      await_job(seen);
    }
  }
};

ThreadPool::ThreadPool(int threads) {
  auto state = std::make_unique<State>(threads);
  for (int thread = 1; thread < threads; thread++) state->workers.emplace_back(&State::work, state.get(), thread);
  state_ = state.release();
}

ThreadPool::~ThreadPool() { delete state_; }

int ThreadPool::threads() const { return state_->ranges.size(); }

void ThreadPool::run(long count, Task task, const void* context) {
  State& state = *state_;
  const long ranges = threads();
  if (count <= 1 || ranges == 1) {
    for (long index = 0; index < count; index++) task(context, index, 0);
    return;
  }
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
