// Running tasks on threads that belong to someone else, which in production is XLA.
#pragma once

#include <functional>

#include "format.h"

namespace jmoe {

struct ThreadPool {
  Index num_threads = 1;
  std::function<void(std::function<void()>)> schedule;

  // Runs `task(0)` to `task(count - 1)`, which begin in that order, and rethrows if one threw.
  //
  // The caller takes tasks too, and waits only for those that have begun. It may itself be one of
  // the pool's threads, and other devices may keep the rest busy, so any other wait could hang.
  void run(Index count, const std::function<void(Index)>& task) const;
};

}  // namespace jmoe
