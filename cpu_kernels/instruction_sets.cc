#include "instruction_sets.h"

#include <atomic>

#include "require.h"

namespace jmoe {
namespace {

std::atomic<std::size_t> chosen = 0;

std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> found;
#if defined(__x86_64__)
  // Every CPU with AVX2 and FMA also has F16C, which older compilers cannot ask about.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") &&
                          __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (has_avx512 && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi")) {
    found.push_back({"avx512_bf16", &kAvx512Bf16});
  }
  if (has_avx512) found.push_back({"avx512", &kAvx512});
  if (has_avx2) found.push_back({"avx2", &kAvx2});
#elif defined(__aarch64__)
  found.push_back({"neon", &kNeon});
#endif
  return found;
}

}  // namespace

const std::vector<InstructionSet>& instruction_sets() {
  // It is never freed, because a GEMM may still be running when the process exits.
  static const auto& found = *new std::vector<InstructionSet>(detect());
  return found;
}

const Kernels& chosen_kernels() {
  const std::size_t index = chosen;
  require(index < instruction_sets().size(),
          "this CPU lacks the kernels' instructions; use backend='xla'");
  return *instruction_sets()[index].kernels;
}

void force_instruction_set(std::size_t index) { chosen = index; }

}  // namespace jmoe
