#include "engine/data/csv_totals.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

namespace sgang::engine {
namespace {

constexpr uint64_t few = 8;

// A spreadsheet adds the numbers that it holds, and saves them as it shows them.
bool is_about(double value, double sum, double magnitude) {
  return std::abs(value - sum) <= 2e-3 * std::abs(sum) + 1e-6 * magnitude;
}

}  // namespace

void Totals::add(std::span<const float> inputs, uint64_t line) {
  for (size_t i = 0; i < inputs.size(); ++i) {
    Column& column = columns_[i];
    column.largest = std::max(column.largest, std::abs(column.last));
    column.last = inputs[i];
    column.sum += inputs[i];
    column.magnitude += std::abs(inputs[i]);
    column.squares += static_cast<double>(inputs[i]) * inputs[i];
  }
  ++rows_;
  if (last_is_sum()) {
    summary_ = {rows_, line, "totals"};
  } else if (last_is_mean()) {
    summary_ = {rows_, line, "averages"};
  }
}

bool Totals::are_in(std::span<const std::string_view> cells, DecimalMark mark) const {
  const auto first = std::ranges::find_if(cells, [](auto cell) { return !cell.empty(); });
  const std::string_view label = cells[layout_.label];
  const auto is_heading = [](std::string_view cell) {
    return cell.size() > 2 && (cell[0] < '+' || cell[0] > '9') && says_total(cell);
  };
  if (rows_ < 2 || (!label.empty() && !is_heading(label) && !is_heading(*first))) return false;
  bool whole = true;
  bool section = true;
  bool telling = false;
  auto column = columns_.begin();
  for (size_t i = 0; i < layout_.columns(); ++i) {
    if (layout_.uses[i] != TableLayout::Use::input) continue;
    const Column& sums = *column++;
    if (cells[i].empty() || says_total(cells[i])) continue;
    const auto value = cell_number(cells[i], mark);
    if (!value) return false;
    whole = whole && is_about(*value, sums.sum, sums.magnitude);
    section = section && is_about(*value, sums.sum - sums.before_section, sums.magnitude);
    telling = telling || (*value != 0 && static_cast<float>(*value) != sums.last);
  }
  return telling && (whole || section);
}

void Totals::end_section() {
  for (Column& column : columns_) column.before_section = column.sum;
}

bool Totals::last_is_sum() const {
  const auto is_sum = [](const Column& column) {
    return is_about(column.last, column.sum - column.last, column.magnitude);
  };
  // Small numbers in a few rows can add up by chance.
  const auto stands_out = [](const Column& column) {
    return std::abs(column.last) > 2 * column.largest;
  };
  return std::ranges::all_of(columns_, is_sum) && std::ranges::any_of(columns_, stands_out);
}

bool Totals::last_is_mean() const {
  const auto rows = static_cast<double>(rows_);
  size_t telling = 0;
  for (const Column& column : columns_) {
    const double mean = column.sum / rows;
    const double spread = std::sqrt(std::max(0.0, column.squares / rows - mean * mean));
    if (std::abs(column.last - mean) > 1e-3 * spread + 2e-7 * std::abs(mean)) return false;
    // A sample may well be the middle one of a few levels, or have a value that all have.
    const bool level = 2 * column.last == std::round(2 * column.last);
    telling += !level && spread > 1e-4 * std::abs(mean) ? 1 : 0;
  }
  return rows_ > few && telling >= 2;
}

void Totals::refuse_last_rows() const {
  if (!summary_) return;
  if (summary_->row != rows_ && (summary_->row < few || rows_ - summary_->row > few)) return;
  layout_.refuse(summary_->line,
                 fmt::format("this row holds the {} of the rows above; remove it, or set "
                             "train.literal to true if it is a sample",
                             summary_->of));
}

}  // namespace sgang::engine
