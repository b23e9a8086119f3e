// Checks on arguments. A failed one throws, and reaches Python as an error with this message.
#pragma once

#include <stdexcept>
#include <string>
#include <string_view>

#include "format.h"

namespace jmoe {

inline void append(std::string& message, std::string_view text) { message += text; }
inline void append(std::string& message, Index number) { message += std::to_string(number); }

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  std::string message;
  (append(message, parts), ...);
  throw std::invalid_argument(message);
}

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) refuse(parts...);
}

}  // namespace jmoe
