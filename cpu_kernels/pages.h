// Making the first write to a large result cheaper.
#pragma once

#include <cstdint>

#include "format.h"

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace jmoe {

// XLA takes large results fresh from the system, where each page of 4 KiB costs a fault. NumPy asks
// for huge pages for the same reason. It is only advice, so a refusal is ignored.
inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] Index size) {
#if defined(__linux__)
  constexpr std::uintptr_t kHugePage = 2 << 20;
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  const std::uintptr_t begin = (address + kHugePage - 1) / kHugePage * kHugePage;
  const std::uintptr_t end = (address + size) / kHugePage * kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace jmoe
