// The kernels' thread pool. They do not use OpenMP, because a second OpenMP runtime beside torch's can crash.
#pragma once

#include <cstddef>

namespace baton {

// Nothing here is inline: each variant is compiled for another instruction set, and the linker
// could keep a copy of an inline function that this CPU cannot run.
class ThreadPool {
 public:
  using Task = void (*)(const void* context, long index, int thread);

  explicit ThreadPool(int threads);
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  int threads() const;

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
