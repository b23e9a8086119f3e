#define DOCTEST_CONFIG_IMPLEMENT_WITH_MAIN
#include <doctest/doctest.h>

#include "instruction_sets.h"

// The other tests run once for each of these, so they would all pass if there were none.
TEST_CASE("this CPU has kernels") {
  REQUIRE(!jmoe::instruction_sets().empty());
  for (const auto& set : jmoe::instruction_sets()) MESSAGE("testing ", doctest::String(set.name));
}
