#include "engine/data/csv_head.h"

#include <algorithm>
#include <map>

#include "base/error.h"
#include "base/text.h"
#include "engine/data/csv_cells.h"
#include "engine/data/csv_rows.h"

namespace sgang::engine {
namespace {

using HeadRows = std::vector<HeadRow>;

HeadRows read_first_rows(const fs::path& path, bool& whole) {
  constexpr size_t most_rows = 1000;
  constexpr uint64_t enough_bytes = 256 << 10;
  HeadRows rows;
  CsvRows reader(path);
  // However long they are, a header and a sample.
  for (int beyond = 0; beyond < 2 && rows.size() < most_rows && reader.next();) {
    HeadRow& row = rows.emplace_back();
    row.cells.assign(reader.cells().begin(), reader.cells().end());
    row.line = reader.line();
    for (size_t i = 0; i < row.cells.size(); ++i) {
      if (row[i].empty()) continue;
      row.width = i + 1;
      ++row.filled;
      if (is_name(row[i])) {
        ++row.names;
      } else if (!is_missing(row[i])) {
        ++row.numbers;
      }
    }
    beyond += reader.bytes_read() > enough_bytes ? 1 : 0;
  }
  whole = reader.at_end();
  if (rows.empty()) throw InputError("{} holds no rows", path.native());
  return rows;
}

size_t usual_width(const HeadRows& rows) {
  std::map<size_t, size_t> numbers;
  for (const HeadRow& row : rows) numbers[row.width] += row.numbers;
  return std::ranges::max_element(numbers.rbegin(), numbers.rend(), {},
                                  [](const auto& entry) { return entry.second; })
      ->first;
}

bool is_wordy(const HeadRow& row) { return row.names >= 2 && row.names > row.numbers; }

// One cell of text, which is not a class.
bool is_title(const HeadRow& row, const HeadRows& rows) {
  if (row.filled != 1 || row.names != 1) return false;
  const size_t column = row.width - 1;
  return std::ranges::none_of(rows, [&](const HeadRow& other) {
    return other.numbers > 0 && other[column] == row[column];
  });
}

size_t first_row_of_numbers(const HeadRows& rows, size_t width) {
  auto first = std::ranges::find_if(rows, [&](const HeadRow& row) {
    return row.width >= width && row.numbers > 0 &&
           row.names <= std::max(row.numbers + 1, rows.back().numbers > 0 ? rows.back().names : 0);
  });
  if (first == rows.end()) {
    first = std::ranges::find_if(rows, is_wordy);
    return first == rows.end() ? 0 : first - rows.begin() + 1;
  }
  // A damaged sample is refused later, and must not pass for a title.
  while (first != rows.begin() && !is_wordy(first[-1]) && !is_title(first[-1], rows)) --first;
  return first - rows.begin();
}

}  // namespace

TableHead::TableHead(const fs::path& path) {
  rows = read_first_rows(path, whole);
  width = usual_width(rows);
  const size_t first = first_row_of_numbers(rows, width);
  for (size_t i = first; i-- > 1;) {
    const HeadRow& upper = rows[i - 1];
    if (!is_wordy(upper) || upper.width < width || upper.filled < rows[first - 1].filled) continue;
    throw InputError(
        "{}:{}: this row has no numbers, and line {} could be the header too; keep one header, and "
        "remove a title or a row of units",
        path.native(), rows[first - 1].line, upper.line);
  }
  if (first > 0 && is_wordy(rows[first - 1])) header = std::move(rows[first - 1]);
  rows.erase(rows.begin(), rows.begin() + static_cast<ptrdiff_t>(first));
  if (!header.cells.empty() && rows.size() > 1 && rows[0].numbers == 0 && rows[1].numbers > 0) {
    throw InputError("{}:{}: this row has no numbers; fill them in, or remove a row of units",
                     path.native(), rows[0].line);
  }
}

bool TableHead::recurs(size_t column) const {
  return std::any_of(rows.begin() + 1, rows.end(),
                     [&](const HeadRow& row) { return row[column] == rows[0][column]; });
}

bool TableHead::counts_up(size_t column) const {
  const std::vector<std::string_view> cells = cells_down(column);
  size_t breaks = 0;
  for (size_t i = 1; i < cells.size(); ++i) {
    const auto above = to_number<uint64_t>(cells[i - 1]);
    if (!above) return false;
    breaks += to_number<uint64_t>(cells[i]) == *above + 1 ? 0 : 1;
  }
  return cells.size() >= 2 && 10 * breaks <= cells.size();
}

std::vector<std::string_view> TableHead::cells_down(size_t column) const {
  std::vector<std::string_view> cells;
  for (const HeadRow& row : rows) {
    const std::string_view cell = row[column];
    if (!cell.empty() && cell != header[column] && !says_total(cell)) cells.push_back(cell);
  }
  return cells;
}

}  // namespace sgang::engine
