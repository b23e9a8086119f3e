#include <doctest/doctest.h>

#include <atomic>
#include <new>
#include <stdexcept>

#include "inputs.h"

namespace jmoe::test {
namespace {

TEST_CASE("each task runs once") {
  Threads threads;
  std::vector<std::atomic<int>> runs(1000);
  threads.pool(4).run(std::ssize(runs), [&](Index task) { ++runs[task]; });
  CHECK(std::count(runs.begin(), runs.end(), 1) == std::ssize(runs));
}

TEST_CASE("a busy pool holds nothing up, and its late helpers do nothing") {
  std::vector<std::function<void()>> queue;
  const ThreadPool busy = {3, [&](std::function<void()> job) { queue.push_back(job); }};
  int runs = 0;
  busy.run(10, [&](Index) { ++runs; });
  CHECK(queue.size() == 2);
  for (const auto& job : queue) job();
  CHECK(runs == 10);
}

TEST_CASE("a pool that has no memory for a helper still runs every task") {
  const ThreadPool full = {3, [](std::function<void()>) { throw std::bad_alloc(); }};
  int runs = 0;
  full.run(10, [&](Index) { ++runs; });
  CHECK(runs == 10);
}

TEST_CASE("a task's exception reaches the caller") {
  Threads threads;
  const auto task = [](Index index) {
    if (index == 7) throw std::runtime_error("seven");
  };
  CHECK_THROWS_WITH(threads.pool(3).run(20, task), "seven");
}

TEST_CASE("subnormal numbers are zero inside a task, and only there") {
  volatile float tiny = 0x1p-140f, inside = 1;
  ThreadPool{}.run(1, [&](Index) { inside = tiny * 0x1p30f; });
  CHECK(inside == 0);
  CHECK(tiny * 0x1p30f == 0x1p-110f);
}

}  // namespace
}  // namespace jmoe::test
