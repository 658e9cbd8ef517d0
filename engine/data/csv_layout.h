#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/file.h"
#include "engine/config/config.h"

namespace sgang::engine {

// What is worked out about a table. With `none`, a first row of numbers is a sample.
enum class Guessing : uint8_t { all, header, none };

// Where a table's samples start and what its columns are for, as its first rows show.
struct TableLayout {
  // A counter must count, and a gap be empty, to the last row.
  enum class Use : char { input = 'i', label = 'l', counter = 'c', ignored = 'x', gap = 'g' };

  size_t columns() const { return uses.size(); }
  size_t inputs() const;
  // Empty without a header.
  std::vector<std::string> input_names() const;
  // `column 3 ("grams")`
  std::string column_text(size_t column) const;
  // For the log. Empty if no column with anything in it is.
  std::string left_out() const;
  // "train.ignore to [...]", with the columns that are left out, and with or without this one.
  std::string ignoring(size_t column, bool ignored = true) const;
  // For a column that may be an input, or may tell the rows apart.
  [[noreturn]] void refuse_column(uint64_t line, size_t column, std::string_view cause) const;
  // As in files that were joined end to end.
  bool repeats_header(std::span<const std::string_view> cells) const;
  [[noreturn]] void refuse(uint64_t line, std::string_view cause) const;

  fs::path path;
  std::vector<std::string> header;  // empty if there is none
  uint64_t first_line = 0;          // of the first sample
  std::vector<Use> uses;
  size_t label = 0;
  bool label_guessed = false;  // neither train.label nor its name says which it is
  bool literal = false;        // no row or class is doubted
};

// A test table follows the layout of `training`, if that is a table.
TableLayout find_layout(const fs::path& path, const TrainConfig& train, Guessing guessing,
                        const TableLayout* training);

}  // namespace sgang::engine
