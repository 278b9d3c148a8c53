// Threads. Tasks are handed out as workers come free, so no result may depend on which worker ran
// a task: each writes its own outputs, and partial sums are added in task order.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>

namespace lightsplat {

// GOMP_parallel, which the GNU, LLVM and Intel OpenMP runtimes all export.
using OpenMpEntry = void (*)(void (*)(void *), void *, unsigned threads, unsigned flags);

// Borrows torch's pool rather than linking a runtime: a second pool would fight the first one's
// spinning threads for the cores. Without this call, workers are plain threads.
void use_openmp(OpenMpEntry entry);

// Runs `worker` on up to `threads` threads, with denormals flushed, and rethrows what it throws.
void run_workers(int threads, const std::function<void()> &worker);

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Calls body(task, scratch) for each task, where each worker has its own make_scratch().
template <class MakeScratch, class Body>
void for_each_task(int threads, int64_t tasks, MakeScratch make_scratch, Body body) {
  std::atomic<int64_t> next{0};
  run_workers(tasks > 1 ? threads : 1, [&] {
    auto scratch = make_scratch();
    for (int64_t task; (task = next.fetch_add(1, std::memory_order_relaxed)) < tasks;)
      body(task, scratch);
  });
}

// Calls body(begin, end) over [0, size) in pieces of `chunk`.
template <class Body> void for_each_chunk(int threads, int64_t size, int64_t chunk, Body body) {
  for_each_task(
      threads, ceil_div(size, chunk), [] { return 0; },
      [&](int64_t task, int) { body(task * chunk, std::min(size, (task + 1) * chunk)); });
}

} // namespace lightsplat
