#include "thread_pool.h"

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>
#include <new>
#include <thread>

#include "cores.h"
#include "scratch.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace jmoe {
namespace {

// Treats subnormal numbers as zero while it lives, as XLA's own code does. Without it, a result
// would depend on the settings of the thread that happened to compute it.
class FlushSubnormals {
 public:
  FlushSubnormals() { write(saved_ | kFlush); }
  ~FlushSubnormals() { write(saved_); }

 private:
#if defined(__x86_64__)
  static constexpr std::uint64_t kFlush = 0x8040;  // FTZ and DAZ in MXCSR.
  static std::uint64_t read() { return _mm_getcsr(); }
  static void write(std::uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
  static constexpr std::uint64_t kFlush = 1 << 24;  // FZ in FPCR.
  static std::uint64_t read() {
    std::uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
#error "jmoe's CPU kernels need x86-64 or AArch64"
#endif
  std::uint64_t saved_ = read();
};

// A helper may start after `run` has returned, so it shares this, and finds no task left.
struct Job {
  Index count = 0;
  const std::function<void(Index)>* task = nullptr;
  std::atomic<Index> next = 0;
  std::atomic<Index> finished = 0;
  std::mutex mutex;
  std::exception_ptr error;

  void work() {
    FlushSubnormals flush;
    for (Index index; (index = next++) < count; ++finished) {
      try {
        (*task)(index);
      } catch (...) {
        std::lock_guard lock(mutex);
        error = std::current_exception();
      }
    }
    trim_scratch();
  }
};

}  // namespace

void ThreadPool::run(Index count, const std::function<void(Index)>& task) const {
  const auto job = std::make_shared<Job>();
  job->count = count;
  job->task = &task;
  try {
    for (Index helper = 1; helper < std::min(count, num_threads); ++helper) {
      schedule([job, core = current_core()] {
        if (job->next < job->count) leave_core(core);
        job->work();
      });
    }
  } catch (const std::bad_alloc&) {
    // Earlier helpers may be using `task`, so the work must end first. It needs no more of them.
  }
  // A helper that woke on this core gets the chance to leave it.
  if (std::min(count, num_threads) > 1) std::this_thread::yield();
  job->work();
  while (job->finished < count) std::this_thread::yield();
  if (job->error) std::rethrow_exception(job->error);
}

}  // namespace jmoe
