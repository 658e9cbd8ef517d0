#include "engine/data/csv_rows.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"

namespace sgang::engine {
namespace {

constexpr size_t most_row_bytes = size_t{16} << 20;
constexpr unsigned char strict_quotes = CSV_STRICT | CSV_STRICT_FINI | CSV_REPALL_NL;

// The bytes of the blank or invisible character at one end of `cell`, or 0. A byte order mark is
// left in the middle where files are joined, and DOS tools end a file with Ctrl-Z.
size_t blank_size(std::string_view cell, bool at_start) {
  if (cell.empty()) return 0;
  const auto edge = static_cast<uint8_t>(at_start ? cell.front() : cell.back());
  if (edge < 0x80) return edge == ' ' || (edge >= '\t' && edge <= '\r') || edge == 0x1A ? 1 : 0;
  for (const std::string_view blank : {"\u00A0", "\u200B", "\u202F", "\u3000", "\uFEFF"}) {
    if (at_start ? cell.starts_with(blank) : cell.ends_with(blank)) return blank.size();
  }
  return 0;
}

std::string_view trim_cell(std::string_view cell) {
  while (const size_t size = blank_size(cell, true)) cell.remove_prefix(size);
  while (const size_t size = blank_size(cell, false)) cell.remove_suffix(size);
  return cell;
}

// How well `separator` cuts a line: the more of it falls into cells that are numbers, the better.
size_t fit_of(std::string_view line, char separator) {
  size_t cells = 0;
  size_t fit = 0;
  for (size_t start = 0; start < line.size();) {
    const size_t end = std::min(line.find(separator, start), line.size());
    std::string_view cell = trim_cell(line.substr(start, end - start));
    if (cell.size() > 1 && cell.front() == '"' && cell.back() == '"')
      cell = cell.substr(1, cell.size() - 2);
    cells += cell.empty() ? 0 : 1;
    if (!cell.empty() && !cell.ends_with(',') &&
        cell.find_first_not_of("0123456789.,+-eE") == std::string_view::npos) {
      fit += cell.size();
    }
    start = end + 1;
  }
  return cells < 2 ? 0 : cells + fit;
}

}  // namespace

CsvRows::CsvRows(const fs::path& path) : path_(path), reader_(path) {
  while (more_ && text_.size() < 1 << 20) more_ = reader_.append_to(text_);
  // The first row must be whole, however long.
  while (more_ && text_.size() <= most_row_bytes &&
         text_.find_first_of("\r\n") == std::string::npos) {
    const size_t wanted = 2 * text_.size();
    while (more_ && text_.size() < wanted) more_ = reader_.append_to(text_);
  }
  // Excel's own way to name it.
  if (text_.starts_with("sep=") && text_.find_first_of("\r\n") == 5) {
    separator_ = text_[4];
    at_ = 5;
  } else {
    choose_separator();
  }
  ::csv_init(&parser_, strict_quotes);
  ::csv_set_delim(&parser_, separator_);
  // Its buffer grows by this much at a time.
  ::csv_set_blk_size(&parser_, 1 << 20);
}

// A comma comes last, as it may be a decimal mark.
void CsvRows::choose_separator() {
  const size_t enough = std::min<size_t>(text_.size(), 1 << 16);
  size_t best = 0;
  for (const char candidate : {';', '\t', '|', ','}) {
    size_t fit = 0;
    for (size_t at = 0; at < enough;) {
      const size_t end = std::min(text_.find_first_of("\r\n", at), text_.size());
      fit += fit_of(std::string_view(text_).substr(at, end - at), candidate);
      at = end + 1;
    }
    if (fit > best) {
      best = fit;
      separator_ = candidate;
    }
  }
}

void CsvRows::refuse(std::string_view cause) const {
  throw InputError("{}:{}: {}", path_.native(), line_, cause);
}

bool CsvRows::next() {
  while (read_row()) {
    if (std::ranges::any_of(cells_, [](std::string_view cell) { return !cell.empty(); }))
      return true;
  }
  return false;
}

std::string_view CsvRows::read_line(size_t taken) {
  for (;;) {
    // The text holds no NUL.
    const size_t end = at_ + std::strcspn(&text_[at_], "\r\n");
    if (taken + end - at_ > most_row_bytes) {
      refuse("this row is longer than the limit of 16 MiB; is a quote left open?");
    }
    // The byte after a carriage return may belong to it.
    if (end + 1 < text_.size() || !more_) {
      const size_t line_end = text_.compare(end, 2, "\r\n") == 0 ? 2 : 1;
      const std::string_view line = std::string_view(text_).substr(at_, end - at_ + line_end);
      at_ += line.size();
      ++next_line_;
      return line;
    }
    text_.erase(0, at_);
    dropped_ += std::exchange(at_, 0);
    // Doubling keeps a long line from being searched over and over.
    const size_t wanted = std::min(2 * text_.size(), most_row_bytes + 1);
    while (more_ && text_.size() <= wanted) more_ = reader_.append_to(text_);
  }
}

bool CsvRows::read_row() {
  line_ = next_line_;
  row_.clear();
  cell_ends_.clear();
  row_ended_ = false;
  for (const uint64_t start = bytes_read(); !row_ended_;) {
    const size_t taken = bytes_read() - start;
    std::string_view line = read_line(taken);
    if (line.empty()) {
      if (::csv_fini(&parser_, end_cell, end_row, this) != 0)
        refuse("a quote opens here and never closes");
      break;
    }
    if (taken == 0 && line.starts_with("\uFEFF")) line.remove_prefix(3);
    parse(line);
  }
  cells_.clear();
  for (size_t start = 0; const size_t end : cell_ends_) {
    cells_.push_back(trim_cell({row_.data() + start, end - start}));
    start = end;
  }
  return row_ended_;
}

// libcsv stops at each byte that breaks the rules for quotes. Two such cases are harmless.
void CsvRows::parse(std::string_view line) {
  for (line.remove_prefix(feed(line)); !line.empty(); line.remove_prefix(feed(line))) {
    if (::csv_error(&parser_) != CSV_EPARSE) throw std::bad_alloc();
    if (parser_.quoted == 0) {
      // A quote inside a cell that did not start with one is text, as in 5'11".
      ::csv_set_opts(&parser_, CSV_REPALL_NL);
      line.remove_prefix(feed(line.substr(0, 1)));
      ::csv_set_opts(&parser_, strict_quotes);
    } else if (const size_t blank = blank_size(line, true); blank > 0) {
      // libcsv passes over only spaces and tabs after a closing quote.
      line.remove_prefix(blank);
      feed(separator_ == ' ' ? "\t" : " ");
    } else {
      refuse(fmt::format("column {} goes on after its closing quote", cell_ends_.size() + 1));
    }
  }
}

size_t CsvRows::feed(std::string_view bytes) {
  return ::csv_parse(&parser_, bytes.data(), bytes.size(), end_cell, end_row, this);
}

void CsvRows::end_cell(void* bytes, size_t size, void* self) {
  auto& rows = *static_cast<CsvRows*>(self);
  rows.row_.append(static_cast<const char*>(bytes), size);
  rows.cell_ends_.push_back(rows.row_.size());
}

void CsvRows::end_row(int /*terminator*/, void* self) {
  static_cast<CsvRows*>(self)->row_ended_ = true;
}

}  // namespace sgang::engine
