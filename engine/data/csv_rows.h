#pragma once

#include <csv.h>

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
  ~CsvRows() { ::csv_free(&parser_); }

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
  // With its line end. Empty at the end of the file. `taken` is how long the row is so far.
  std::string_view read_line(size_t taken);
  // False at the end of the file.
  bool read_row();
  void parse(std::string_view line);
  size_t feed(std::string_view bytes);
  static void end_cell(void* bytes, size_t size, void* self);
  static void end_row(int terminator, void* self);

  fs::path path_;
  TextReader reader_;
  std::string text_;
  bool more_ = true;
  size_t at_ = 0;
  uint64_t dropped_ = 0;
  uint64_t line_ = 1;
  uint64_t next_line_ = 1;
  char separator_ = ',';
  csv_parser parser_{};
  std::string row_;  // its cells, end to end
  std::vector<size_t> cell_ends_;
  bool row_ended_ = false;
  std::vector<std::string_view> cells_;
};

}  // namespace sgang::engine
