// Keeping a helper off the core of the thread that woke it.
//
// Python is still busy when XLA begins a short program. On a small machine Linux then finds no idle
// core, wakes the helper beside its caller, and leaves both there for longer than decoding takes.
#pragma once

#if defined(__linux__)
#include <sched.h>
#endif

namespace jmoe {

#if defined(__linux__)
inline int current_core() { return sched_getcpu(); }

// Moves this thread to another of its cores, if it is on `core`. Its affinity ends as it began.
inline void leave_core(int core) {
  cpu_set_t allowed;
  if (core < 0 || current_core() != core || sched_getaffinity(0, sizeof allowed, &allowed)) return;
  cpu_set_t others = allowed;
  CPU_CLR(core, &others);
  if (sched_setaffinity(0, sizeof others, &others) == 0) {
    sched_setaffinity(0, sizeof allowed, &allowed);
  }
}
#else
inline int current_core() { return -1; }
inline void leave_core(int) {}
#endif

}  // namespace jmoe
