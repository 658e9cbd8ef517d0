#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/file.h"

namespace sgang::engine {

struct HeadRow {
  std::vector<std::string> cells;
  uint64_t line = 0;
  size_t width = 0;  // without the empty cells at its end
  size_t filled = 0;
  size_t names = 0;
  size_t numbers = 0;

  // Empty past the end.
  std::string_view operator[](size_t column) const {
    return column < cells.size() ? std::string_view(cells[column]) : std::string_view();
  }
};

// The first rows of a table, without any titles above it.
struct TableHead {
  explicit TableHead(const fs::path& path);

  // Whether a row below the first has the same in that column.
  bool recurs(size_t column) const;
  // Whether the column goes 5, 6, 7 and on. It may start again, as in tables that were joined.
  bool counts_up(size_t column) const;
  // Without those that are empty, or of rows that are no samples.
  std::vector<std::string_view> cells_down(size_t column) const;

  // A row of names above the first row of numbers. A header of numbers is still among `rows`.
  HeadRow header;
  std::vector<HeadRow> rows;
  bool whole = false;  // there are no more rows
  size_t width = 0;    // of the rows that hold most of the numbers
};

}  // namespace sgang::engine
