// Measures the limits of the machine that it was compiled for: `limits THREADS`.
//
// It prints the names of the limits that it can measure. Then it answers each name on its standard
// input with the seconds that all threads together need for one byte, or for one FLOP.

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <iostream>
#include <map>
#include <string>
#include <thread>
#include <vector>

#if defined(__AVX512BF16__)
#include <immintrin.h>
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
#include <arm_neon.h>
#endif

namespace {

// Enough independent sums to hide the latency of a multiply-add, and few enough for the registers.
#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kSums = 24;
#elif defined(__AVX__)
constexpr int kVectorBytes = 32, kSums = 12;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kSums = 24;
#else
constexpr int kVectorBytes = 16, kSums = 12;
#endif

using Floats = float __attribute__((vector_size(kVectorBytes)));
using Words = uint64_t __attribute__((vector_size(kVectorBytes)));

struct alignas(64) Line {
  Words parts[64 / kVectorBytes];
};

// Makes the compiler produce a vector in a register, and forget what it holds.
template <typename Vector>
void Hide(Vector& vector) {
#if defined(__aarch64__)
  asm volatile("" : "+w"(vector));
#else
  asm volatile("" : "+v"(vector));
#endif
}

// Linux often starts a thread on its parent's core, and a short run would end before it is moved.
void PinToCore([[maybe_unused]] int index) {
#if defined(__linux__)
  cpu_set_t allowed, one;
  sched_getaffinity(getpid(), sizeof allowed, &allowed);
  CPU_ZERO(&one);
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &allowed) && index-- == 0) CPU_SET(core, &one);
  }
  sched_setaffinity(0, sizeof one, &one);
#endif
}

// The clock starts once every thread is running on its own core.
double SecondsOnAll(int threads, const std::function<void(int)>& work) {
  using Clock = std::chrono::steady_clock;
  std::atomic<int> waiting = threads;
  std::vector<Clock::time_point> starts(threads), ends(threads);
  std::vector<std::thread> workers;
  for (int thread = 0; thread < threads; ++thread) {
    workers.emplace_back([&, thread] {
      PinToCore(thread);
      for (--waiting; waiting > 0;) std::this_thread::yield();
      starts[thread] = Clock::now();
      work(thread);
      ends[thread] = Clock::now();
    });
  }
  for (std::thread& worker : workers) worker.join();
  return std::chrono::duration<double>(std::ranges::max(ends) - std::ranges::min(starts)).count();
}

// Reads `count` lines as `kStreams` parts side by side, and prefetches `kAhead` lines ahead.
template <int kStreams, int kAhead>
void Read(const Line* lines, size_t count) {
  const size_t length = count / kStreams;
  Words seen = {};
  for (size_t i = 0; i < length; ++i) {
#pragma GCC unroll 8
    for (int stream = 0; stream < kStreams; ++stream) {
      const Line* line = lines + stream * length + i;
      if (kAhead > 0 && i + kAhead < length) __builtin_prefetch(line + kAhead);
#pragma GCC unroll 4
      for (const Words& part : line->parts) seen |= part;
    }
  }
  Hide(seen);
}

// Far more than the caches hold, in whatever pages the allocator gives, as for JAX's arrays.
std::vector<Line> MakeBuffer() {
  long bytes = 512L << 20;
#ifdef _SC_LEVEL3_CACHE_SIZE
  bytes = std::clamp(16 * sysconf(_SC_LEVEL3_CACHE_SIZE), bytes, 4 * bytes);
#endif
  return std::vector<Line>(bytes / sizeof(Line), Line{{Words{} + 1}});
}

// Which pattern is the fastest depends on the CPU's prefetchers.
double SecondsPerByte(int threads, const std::vector<Line>& buffer) {
  const size_t share = buffer.size() / threads;
  std::vector<double> times;
  for (auto read : {Read<1, 0>, Read<1, 32>, Read<2, 0>, Read<4, 0>, Read<4, 16>, Read<8, 0>}) {
    times.push_back(SecondsOnAll(threads, [&](int t) { read(&buffer[t * share], share); }));
  }
  return *std::min_element(times.begin(), times.end()) / (threads * share * sizeof(Line));
}

// `step(sum, x)` adds `products` products to each lane of the sum.
template <typename Step>
double SecondsPerFlop(int threads, int products, Step step) {
  constexpr int kRepeats = 100'000'000 / kSums;
  const double seconds = SecondsOnAll(threads, [step](int) {
    Floats sums[kSums] = {};
    Floats x = Floats{} + 0.001f;
    for (int repeat = 0; repeat < kRepeats; ++repeat) {
#pragma GCC unroll 24
      for (int i = 0; i < kSums; ++i) {
        Hide(x);  // Or one product would serve all sums.
        Floats sum = step(sums[i], x);
        Hide(sum);
        sums[i] = sum;
      }
    }
  });
  return seconds / (2.0 * products * (kVectorBytes / sizeof(float)) * kSums * kRepeats * threads);
}

}  // namespace

int main(int argc, char** argv) {
  const int threads = argc == 2 ? std::atoi(argv[1]) : 0;
  if (threads < 1) {
    std::cerr << "usage: limits THREADS\n";
    return 1;
  }
  const std::vector<Line> buffer = MakeBuffer();
  std::map<std::string, std::function<double()>> limits;
  limits["read"] = [&] { return SecondsPerByte(threads, buffer); };
  limits["float32"] = [&] {
    return SecondsPerFlop(threads, 1, [](Floats sum, Floats x) { return sum + x * x; });
  };
#if defined(__AVX512BF16__)
  limits["bfloat16"] = [&] {
    return SecondsPerFlop(threads, 2, [](Floats sum, Floats x) -> Floats {
      const auto pairs = reinterpret_cast<__m512bh>(x);
      return _mm512_dpbf16_ps(sum, pairs, pairs);
    });
  };
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
  limits["bfloat16"] = [&] {
    return SecondsPerFlop(threads, 2, [](Floats sum, Floats x) -> Floats {
      const bfloat16x8_t pairs = vreinterpretq_bf16_f32(x);
      return vbfdotq_f32(sum, pairs, pairs);
    });
  };
#endif

  for (const auto& limit : limits) std::cout << limit.first << ' ';
  std::cout << std::endl;
  for (std::string name; std::cin >> name;) std::cout << limits.at(name)() << std::endl;
}
