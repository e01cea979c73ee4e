// Share numbered tasks among XLA's own threads.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <new>

#include "xla/ffi/api/ffi.h"

namespace jaxattn {

// The caller works too, and then waits only for tasks that have begun. So a busy pool delays nothing, and cannot
// deadlock. A helper that starts after the call has ended finds no task, and touches nothing but this object.
class Queue {
 public:
  Queue(size_t num_tasks, std::function<void(size_t)> task) : num_tasks_(num_tasks), task_(std::move(task)) {}

  void work() {
    for (size_t i = next_++; i < num_tasks_; i = next_++) {
      bool succeeded = run(i);
      std::lock_guard lock(mutex_);
      out_of_memory_ |= !succeeded;
      if (++num_ended_ == num_tasks_) all_ended_.notify_one();
    }
  }

  void wait() {
    std::unique_lock lock(mutex_);
    all_ended_.wait(lock, [&] { return num_ended_ == num_tasks_; });
    if (out_of_memory_) throw std::bad_alloc();
  }

 private:
  bool run(size_t i) {
    try {
      task_(i);
      return true;
    } catch (const std::bad_alloc&) {
      return false;
    }
  }

  const size_t num_tasks_;
  const std::function<void(size_t)> task_;
  std::atomic<size_t> next_ = 0;
  std::mutex mutex_;
  std::condition_variable all_ended_;
  size_t num_ended_ = 0;
  bool out_of_memory_ = false;
};

// Run `task(i)` for each i below `num_tasks`, on at most `most_threads`. It throws `std::bad_alloc` if a task did.
inline void share(xla::ffi::ThreadPool& pool, int64_t most_threads, size_t num_tasks,
                  std::function<void(size_t)> task) {
  int64_t threads = std::min({pool.num_threads(), static_cast<int64_t>(num_tasks), most_threads});
  auto queue = std::make_shared<Queue>(num_tasks, std::move(task));
  try {
    for (int64_t i = 1; i < threads; ++i) pool.Schedule([queue] { queue->work(); });
  } catch (const std::bad_alloc&) {
    // Fewer threads do the work. Leaving now would free what the tasks use under those that have started.
  }
  queue->work();
  queue->wait();
}

}  // namespace jaxattn
