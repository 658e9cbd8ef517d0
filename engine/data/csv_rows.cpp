#include "engine/data/csv_rows.h"

#include <algorithm>

#include "base/error.h"

namespace sgang::engine {
namespace {

constexpr size_t most_row_bytes = size_t{16} << 20;

std::string_view trim_cell(std::string_view cell) {
  constexpr std::string_view no_break = "\xC2\xA0";
  while (!cell.empty()) {
    if (cell.front() == ' ' || cell.front() == '\t') {
      cell.remove_prefix(1);
    } else if (cell.back() == ' ' || cell.back() == '\t' || cell.back() == '\x1A') {
      cell.remove_suffix(1);
    } else if (cell.starts_with(no_break)) {
      cell.remove_prefix(no_break.size());
    } else if (cell.ends_with(no_break)) {
      cell.remove_suffix(no_break.size());
    } else {
      break;
    }
  }
  return cell;
}

}  // namespace

CsvRows::CsvRows(const fs::path& path) : path_(path), reader_(path) {
  while (more_ && text_.size() < 1 << 20) more_ = reader_.append_to(text_);
  // Excel's own way to name it.
  if (text_.starts_with("sep=") && text_.find_first_of("\r\n") == 5) {
    separator_ = text_[4];
    at_ = 5;
  } else {
    choose_separator();
  }
}

// The one that the most of the first lines hold. A comma comes last, as it may be a decimal mark.
void CsvRows::choose_separator() {
  size_t most = 0;
  for (const char candidate : {';', '\t', '|', ','}) {
    size_t lines = 0;
    size_t holding = 0;
    bool quoted = false;
    bool started = false;
    bool pending = false;
    bool held = false;
    for (size_t i = 0; i < text_.size() && lines < 20; ++i) {
      const char c = text_[i];
      if (c == '"') quoted = !quoted;
      if (!quoted && (c == '\n' || c == '\r')) {
        lines += started ? 1 : 0;
        started = pending = held = false;
      } else if (!quoted && c == candidate) {
        pending = started;
      } else if (c != ' ' && c != '\t') {
        started = true;
        if (pending && !std::exchange(held, true)) ++holding;
      }
    }
    if (holding > most) {
      most = holding;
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
  const std::string_view text = text_;
  const auto cell_end = [&](size_t i) {
    while (i < text.size() && text[i] != separator_ && text[i] != '\n' && text[i] != '\r') ++i;
    return i;
  };
  size_t lines = 1;
  size_t at = at_;
  for (;; ++at) {
    while (at < text.size() && text[at] == ' ') ++at;
    const size_t start = at;
    if (at < text.size() && text[at] == '"') {
      // A doubled quote is left doubled: it can only be in a name, which is merely compared.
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
  return true;
}

}  // namespace sgang::engine
