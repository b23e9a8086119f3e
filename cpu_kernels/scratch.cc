#include "scratch.h"

#include <cstddef>
#include <vector>

namespace jmoe {
namespace {

constexpr std::size_t kMostKeptBytes = 16 << 20;

struct alignas(64) Line {
  std::byte bytes[64];
};

thread_local std::vector<Line> buffers[static_cast<int>(Scratch::kCount)];

}  // namespace

void* scratch_bytes(Scratch use, Index size) {
  std::vector<Line>& buffer = buffers[static_cast<int>(use)];
  const auto lines = static_cast<std::size_t>(ceil_div(size, sizeof(Line)));
  if (buffer.size() < lines) buffer = std::vector<Line>(lines);
  return buffer.data();
}

void trim_scratch() {
  for (std::vector<Line>& buffer : buffers) {
    if (buffer.size() * sizeof(Line) > kMostKeptBytes) buffer = std::vector<Line>();
  }
}

}  // namespace jmoe
