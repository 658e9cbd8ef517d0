#pragma once

#include <fmt/core.h>

#include <string>
#include <vector>

#include "base/clock.h"

namespace sgang::cli {

// Rows of equally many cells.
using Table = std::vector<std::vector<std::string>>;

inline void print_table(const Table& table) {
  std::vector<size_t> widths(table.at(0).size());
  for (const auto& row : table) {
    for (size_t i = 0; i + 1 < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size() + 2);
  }
  for (const auto& row : table) {
    for (size_t i = 0; i < row.size(); ++i) fmt::print("{:{}}", row[i], widths[i]);
    fmt::print("\n");
  }
}

// "2030-01-31 23:59:59"
inline std::string short_time(int64_t ms) {
  return format_utc(ms).substr(0, 19).replace(10, 1, " ");
}

}  // namespace sgang::cli
