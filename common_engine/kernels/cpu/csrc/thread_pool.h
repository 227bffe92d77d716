// The kernels' thread pool. They do not use OpenMP, because a second OpenMP runtime beside torch's can crash.
#pragma once

#include <cstddef>

namespace baton {

class CoreShare;

// Nothing here is inline: each variant is compiled for another instruction set, and the linker
// could keep a copy of an inline function that this CPU cannot run.
class ThreadPool {
 public:
  using Task = void (*)(const void* context, long index, int thread);

  explicit ThreadPool(int threads);
  // Makes a pool with a thread for every core, of which only as many run as the share allows at the time.
  explicit ThreadPool(const CoreShare& share);
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  // Every `thread` that a task is given is below this.
  int threads() const;
  // This many threads would take tasks now.
  int active_threads();

  // Runs tasks [0, count) on the caller and the workers, and returns when all are done. Only one thread may call it at
  // a time.
  void run(long count, Task task, const void* context);

  // A kernel that calls others keeps its own data in the outer workspace.
  enum Level { inner, outer };

  // Returns cache-line-aligned scratch memory, which is valid until the next call for that level.
  char* workspace(size_t bytes, Level level = inner);

 private:
  struct State;
  State* state_;
};

}  // namespace baton
