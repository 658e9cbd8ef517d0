#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "engine/data/reader.h"

namespace sgang::engine {

// The rows of a CSV file, cut into cells. Rows with nothing in them are left out.
class CsvRows {
 public:
  // The first rows decide the separator.
  explicit CsvRows(const fs::path& path);

  bool next();
  // Without their quotes and the blanks around them. They hold until next().
  const std::vector<std::string_view>& cells() const { return cells_; }
  uint64_t line() const { return line_; }
  uint64_t bytes_read() const { return dropped_ + at_; }
  bool at_end() const { return !more_ && at_ == text_.size(); }
  char separator() const { return separator_; }

  [[noreturn]] void refuse(std::string_view cause) const;

 private:
  void choose_separator();
  // Reads on if the row is not whole yet. False at the end of the file.
  bool find_row();
  // False if the row goes on past what has been read.
  bool cut_row();
  void undouble_quotes(std::string_view& cell);

  fs::path path_;
  TextReader reader_;
  std::string text_;
  bool more_ = true;
  size_t at_ = 0;
  uint64_t dropped_ = 0;
  uint64_t line_ = 1;
  uint64_t next_line_ = 1;
  char separator_ = ',';
  std::vector<std::string_view> cells_;
  std::vector<size_t> with_quotes_;  // the cells that hold a doubled one
};

}  // namespace sgang::engine
