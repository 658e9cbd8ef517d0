#pragma once

#include <optional>

#include "base/error.h"

namespace sgang::queue {

// Runs a step whose failure must not stop the steps after it. Returns its error, if it has one.
template <typename Step>
std::optional<std::string> failure_of(const Step& step) {
  try {
    step();
    return std::nullopt;
  } catch (const Error& error) {
    return error.what();
  }
}

}  // namespace sgang::queue
