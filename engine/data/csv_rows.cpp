#include "engine/data/csv_rows.h"

#include <algorithm>

#include "base/error.h"

namespace sgang::engine {
namespace {

constexpr size_t most_row_bytes = size_t{16} << 20;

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
  while (find_row()) {
    if (std::ranges::any_of(cells_, [](std::string_view cell) { return !cell.empty(); }))
      return true;
  }
  return false;
}

bool CsvRows::find_row() {
  line_ = next_line_;
  while (at_ < text_.size() || more_) {
    if (cut_row()) return true;
    text_.erase(0, at_);
    dropped_ += std::exchange(at_, 0);
    if (text_.size() > most_row_bytes) {
      refuse("this row is longer than the limit of 16 MiB; is a quote left open?");
    }
    // Doubling keeps a long row from being cut over and over.
    const size_t wanted = std::min(2 * text_.size(), most_row_bytes);
    while (more_ && text_.size() <= wanted) more_ = reader_.append_to(text_);
  }
  return false;
}

bool CsvRows::cut_row() {
  cells_.clear();
  with_quotes_.clear();
  const std::string_view text = text_;
  const auto cell_end = [&](size_t i) {
    while (i < text.size() && text[i] != separator_ && text[i] != '\n' && text[i] != '\r') ++i;
    return i;
  };
  size_t lines = 1;
  size_t at = at_;
  for (;; ++at) {
    if (at == at_ && text.substr(at).starts_with("\uFEFF")) at += 3;
    while (at < text.size() && text[at] == ' ') ++at;
    const size_t start = at;
    if (at < text.size() && text[at] == '"') {
      do {
        at = text.find('"', at + 1);
        if (at == std::string_view::npos) {
          if (more_) return false;
          refuse("a quote opens here and never closes");
        }
        ++at;
      } while (at < text.size() && text[at] == '"');
      lines += std::ranges::count(text.substr(start, at - start), '\n');
      cells_.push_back(trim_cell(text.substr(start + 1, at - start - 2)));
      if (cells_.back().find('"') != std::string_view::npos)
        with_quotes_.push_back(cells_.size() - 1);
      const size_t closed = std::exchange(at, cell_end(at));
      if (at == text.size() && more_) return false;
      if (!trim_cell(text.substr(closed, at - closed)).empty()) {
        refuse(fmt::format("column {} goes on after its closing quote", cells_.size()));
      }
    } else {
      at = cell_end(at);
      cells_.push_back(trim_cell(text.substr(start, at - start)));
    }
    // The byte after a carriage return may belong to it.
    if (at + 1 >= text.size() && more_) return false;
    if (at == text.size() || text[at] != separator_) break;
  }
  at_ = std::min(text.size(), at + (text.substr(at).starts_with("\r\n") ? 2 : 1));
  next_line_ += lines;
  for (const size_t index : with_quotes_) undouble_quotes(cells_[index]);
  return true;
}

// In place, so only once the row is whole.
void CsvRows::undouble_quotes(std::string_view& cell) {
  char* const kept = &text_[cell.data() - text_.data()];
  size_t size = 0;
  for (size_t i = 0; i < cell.size(); ++i) {
    const char c = cell[i];
    kept[size++] = c;
    if (c == '"') ++i;
  }
  cell = cell.substr(0, size);
}

}  // namespace sgang::engine
