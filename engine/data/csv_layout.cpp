#include "engine/data/csv_layout.h"

#include <algorithm>
#include <cctype>
#include <cmath>

#include "base/error.h"
#include "base/text.h"
#include "engine/data/csv_cells.h"
#include "engine/data/csv_columns.h"
#include "engine/data/csv_head.h"

namespace sgang::engine {
namespace {

// numpy.savetxt writes its header as a comment.
std::string_view uncommented(std::string_view cell) {
  return cell.starts_with("# ") ? cell.substr(2) : cell;
}

// Whether the first row's inputs go in even steps, as wavelengths or years do, and no other's.
bool is_scale(const TableHead& head, size_t label) {
  const auto is_even = [&](const HeadRow& row) {
    std::vector<double> values;
    for (size_t i = 0; i < row.width; ++i) {
      if (i != label) values.push_back(cell_number(row[i]).value_or(NAN));
    }
    if (values.size() < 3) return false;
    const double step = values[1] - values[0];
    for (size_t i = 2; i < values.size(); ++i) {
      // Its marks may have been rounded.
      if (!(std::abs(values[i] - values[i - 1] - step) < 0.05 * std::abs(step))) return false;
    }
    return true;
  };
  const auto even = static_cast<size_t>(std::ranges::count_if(head.rows, is_even));
  return head.rows.size() >= 8 && is_even(head.rows[0]) && 20 * (even - 1) < head.rows.size();
}

class LayoutFinder {
 public:
  LayoutFinder(const fs::path& path, const TrainConfig& train, Guessing guessing,
               const TableLayout* training)
      : head_(path),
        wanted_(train.label),
        ignored_(train.ignore),
        guessing_(guessing),
        training_(training) {
    layout_.path = path;
    layout_.literal = guessing != Guessing::all;
  }

  TableLayout find() {
    if (head_.header.cells.empty() && guessing_ != Guessing::none && numbers_are_header()) {
      head_.header = std::move(head_.rows.front());
      head_.rows.erase(head_.rows.begin());
    }
    count_columns();
    if (head_.rows.empty()) {
      throw InputError("{} holds a header and no samples", layout_.path.native());
    }
    layout_.first_line = head_.rows[0].line;
    if (!follow_training()) {
      mark_gaps();
      mark_ignored();
      const bool guess = !ignored_ && !layout_.literal;
      if (guess) mark_remarks(head_, layout_);
      choose_label();
      if (training_ != nullptr && !training_->header.empty()) {
        mark_as_in_training(head_, *training_, layout_);
      } else if (guess) {
        mark_row_numbers(head_, layout_);
      } else if (!ignored_ && !layout_.header.empty() && layout_.label != 0 &&
                 layout_.inputs() > 1 && is_one_of(layout_.header[0], {"", "unnamed: 0"})) {
        layout_.uses[0] = Use::ignored;
      }
    }
    if (layout_.inputs() == 0 && ignored_) refuse("train.ignore leaves no column for an input");
    if (layout_.inputs() == 0) refuse_one_column();
    return std::move(layout_);
  }

 private:
  using Use = TableLayout::Use;

  const HeadRow& top() const { return head_.header.cells.empty() ? head_.rows[0] : head_.header; }
  [[noreturn]] void refuse(std::string_view cause) const { layout_.refuse(top().line, cause); }
  [[noreturn]] void refuse_one_column() const {
    refuse(
        "this row has one column; a table has inputs and a label, separated by commas, "
        "semicolons or tabs");
  }

  std::vector<size_t> columns_named(const HeadRow& row, const std::string& name) const {
    std::vector<size_t> found;
    std::vector<size_t> exact;
    for (size_t i = 0; i < row.width; ++i) {
      const std::string_view cell = i == 0 ? uncommented(row[i]) : row[i];
      if (name.empty() ? is_one_of(cell, {"label", "labels", "class", "target"})
                       : cell.size() == name.size() && lower(cell) == lower(name)) {
        found.push_back(i);
        if (cell == name) exact.push_back(i);
      }
    }
    return exact.size() == 1 ? exact : found;
  }

  std::optional<size_t> numbered(const std::string& text, std::string_view said,
                                 size_t columns) const {
    const auto number = to_number<int64_t>(text);
    if (!number) return std::nullopt;
    const auto count = static_cast<int64_t>(columns);
    if (*number == 0 || *number > count || *number < -count) {
      refuse(fmt::format("{} {}, but the columns are 1 to {}, or -1 for the last", said, *number,
                         columns));
    }
    return *number > 0 ? *number - 1 : count + *number;
  }

  std::optional<size_t> numbered_label(size_t columns) const {
    return numbered(wanted_, "train.label is", columns);
  }

  [[noreturn]] void refuse_name(std::string_view said, const std::string& name) const {
    const bool helps =
        !layout_.header.empty() && (layout_.columns() <= 20 || nearest(name, layout_.header));
    refuse(fmt::format("{} {}, and no column has that name; {}", said, quote(name),
                       helps ? suggest(name, layout_.header) : "give its number"));
  }

  // Whether the first row is a header, though most of its cells are numbers.
  bool numbers_are_header() const {
    const HeadRow& first = head_.rows[0];
    if (first.width < 2 || first.width < head_.width) return false;
    if (training_ != nullptr && !training_->header.empty()) {
      return training_->repeats_header(
                 std::vector<std::string_view>(first.cells.begin(), first.cells.end())) ||
             (first[0].empty() && first.names > 0);
    }
    const auto number = numbered_label(first.width);
    // A class may be called "target" too.
    if (const auto named = number ? std::vector<size_t>() : columns_named(first, wanted_);
        !named.empty() && (!wanted_.empty() || !head_.recurs(named[0]))) {
      return true;
    }
    const size_t label = number.value_or(first.width - 1);
    const HeadRow& second = head_.rows[std::min<size_t>(1, head_.rows.size() - 1)];
    const bool lone_name = is_name(first[label]) && !head_.recurs(label);
    const bool indexed = label != 0 && first[0] != second[0] && !second[0].empty() &&
                         (is_unnamed(first[0]) || names_an_identifier(first[0]));
    // pandas numbers the columns that have no names.
    size_t run = 0;
    size_t next = indexed ? 1 : 0;
    for (; next < first.width; ++next) {
      if (next == label && lone_name) continue;
      if (first[next] != std::to_string(run)) break;
      ++run;
    }
    if (next == first.width && run >= (indexed ? 1 : lone_name ? 3 : 4)) return true;
    const bool name_above_numbers =
        !cell_number(first[label].substr(0, 1)) &&
        std::all_of(head_.rows.begin() + 1, head_.rows.end(), [&](const HeadRow& row) {
          return !is_name(row[label]) || says_total(row[label]);
        });
    if (lone_name && head_.rows.size() > 1 && (indexed || name_above_numbers)) return true;
    if (lone_name && is_scale(head_, label)) return true;
    if (!layout_.literal && numbers_two_frames(indexed, label)) return true;
    if (!layout_.literal && next == first.width && run >= 2 && head_.rows.size() > 2 &&
        std::all_of(head_.rows.begin() + 1, head_.rows.end(), [](const HeadRow& row) {
          return row[0].find_first_of(".,") != std::string_view::npos;
        })) {
      refuse_numbered_row();
    }
    return first.names - (is_name(first[label]) ? 1 : 0) >
               first.numbers - (is_name(first[label]) || is_missing(first[label]) ? 0 : 1) &&
           second.numbers > first.numbers;
  }

  [[noreturn]] void refuse_numbered_row() const {
    refuse(
        "this row may be a sample, or the numbers of the columns; write a header of names, or "
        "set train.literal to true if it is a sample");
  }

  // pandas numbers the columns of each frame that it joins: 0, 1, 2, 0.
  bool numbers_two_frames(bool indexed, size_t label) const {
    const HeadRow& first = head_.rows[0];
    size_t at = indexed ? 1 : 0;
    const auto take_run = [&] {
      size_t run = 0;
      for (; first[at] == std::to_string(run); ++at) ++run;
      return run;
    };
    const size_t left = take_run();
    const size_t right = take_run();
    if (at != first.width || right == 0 || left + right < (indexed ? 2 : 3)) return false;
    if (indexed) return true;
    const auto below = std::span(head_.rows).subspan(1);
    if (below.size() < 3) return false;
    size_t unlike = 0;
    size_t decimal = 0;
    for (size_t column = 0; column < first.width; ++column) {
      unlike += column != label && !head_.recurs(column) ? 1 : 0;
      // pandas would have written a sample's 1 as 1.0.
      decimal +=
          std::ranges::all_of(below,
                              [&](const HeadRow& row) {
                                return is_name(row[column]) ||
                                       row[column].find_first_of(".,") != std::string_view::npos;
                              })
              ? 1
              : 0;
    }
    if (decimal >= 2) return true;
    if (decimal == 1 || unlike + 1 == first.width || std::max(left, right) >= 4)
      refuse_numbered_row();
    return false;
  }

  void count_columns() {
    HeadRow& header = head_.header;
    size_t columns = head_.width;
    if (!header.cells.empty()) {
      header.cells[0] = std::string(uncommented(header[0]));
      const size_t below = head_.rows.empty() ? 0 : head_.rows[0].width;
      // R's write.table has no cell above the rows' numbers.
      if (below == header.cells.size() + 1 && head_.rows[0][0] == "1" && head_.counts_up(0)) {
        header.cells.insert(header.cells.begin(), "");
        ++header.width;
      }
      if (below > header.cells.size() && below == head_.width) {
        refuse(fmt::format("this header has {}, and line {} has {}; if it is a title, remove it",
                           counted(header.cells.size(), "column"), head_.rows[0].line, below));
      }
      columns = std::max(header.width, std::min(below, header.cells.size()));
      header.cells.resize(columns);
      layout_.header = header.cells;
    }
    if (columns < 2) refuse_one_column();
    layout_.uses.assign(columns, Use::input);
  }

  bool follow_training() {
    if (training_ == nullptr) return false;
    const bool headed = !layout_.header.empty();
    const bool alike = headed ? std::ranges::equal(layout_.header, training_->header)
                              : layout_.columns() == training_->columns();
    if (alike) {
      layout_.uses = training_->uses;
      layout_.label = training_->label;
      return true;
    }
    if (headed) return false;
    mark_gaps();
    // The label keeps its place among the inputs.
    auto before =
        std::count(training_->uses.begin(), training_->uses.begin() + training_->label, Use::input);
    for (size_t i = 0; i < layout_.columns() && before >= 0; ++i) {
      if (layout_.uses[i] != Use::input) continue;
      layout_.label = i;
      --before;
    }
    layout_.uses[layout_.label] = Use::label;
    return true;
  }

  // A last column that has a name is more likely a label that is missing.
  void mark_gaps() {
    for (size_t i = 0; i < layout_.columns(); ++i) {
      const auto is_empty = [&](const HeadRow& row) { return row[i].empty(); };
      const bool spare =
          is_unnamed(head_.header[i]) || (i + 1 < layout_.columns() && head_.rows.size() >= 10);
      if (spare && std::ranges::all_of(head_.rows, is_empty)) {
        layout_.uses[i] = Use::gap;
      }
    }
  }

  // A test table with other columns goes by the training table's names.
  void mark_ignored() {
    if (!ignored_ || (training_ != nullptr && !training_->header.empty())) return;
    for (const std::string& name : *ignored_) {
      const auto number = numbered(name, "train.ignore has", layout_.columns());
      const auto found = number         ? std::vector{*number}
                         : name.empty() ? std::vector<size_t>()
                                        : columns_named(head_.header, name);
      if (found.empty()) refuse_name("train.ignore has", name);
      for (const size_t column : found) layout_.uses[column] = Use::ignored;
    }
  }

  void choose_label() {
    layout_.label = numbered_label(layout_.columns()).value_or(SIZE_MAX);
    if (layout_.label == SIZE_MAX) layout_.label = named_label();
    if (ignored_ && layout_.uses[layout_.label] == Use::ignored) {
      refuse(fmt::format("{} is the label, and is in train.ignore; take it out, or set train.label",
                         layout_.column_text(layout_.label)));
    }
    layout_.uses[layout_.label] = Use::label;
    if (training_ == nullptr || !training_->header.empty()) return;
    // Without the training table's names, only their places can match the columns up.
    const auto place = [](const TableLayout& one) {
      return std::count(one.uses.begin() + one.label, one.uses.end(), Use::input);
    };
    if (place(layout_) != place(*training_)) {
      refuse(fmt::format(
          "the label is {}, but the training data has no header, and its label is "
          "taken from {}; set train.label",
          layout_.column_text(layout_.label), training_->column_text(training_->label)));
    }
  }

  size_t named_label() {
    std::vector<size_t> found;
    if (training_ != nullptr && !training_->header.empty()) {
      found = columns_named(head_.header, training_->header[training_->label]);
    }
    if (found.size() != 1) found = columns_named(head_.header, wanted_);
    if (ignored_ && wanted_.empty())
      std::erase_if(found, [&](size_t column) { return layout_.uses[column] == Use::ignored; });
    if (found.size() > 1) {
      refuse(fmt::format(
          "columns {} and {} could both be the label; set train.label to the number of one",
          found[0] + 1, found[1] + 1));
    }
    if (!found.empty()) return found[0];
    if (!wanted_.empty()) refuse_name("train.label is", wanted_);
    layout_.label_guessed = true;
    size_t last = layout_.columns() - 1;
    while (last > 0 && layout_.uses[last] != Use::input) --last;
    return last;
  }

  TableHead head_;
  const std::string& wanted_;
  const std::optional<std::vector<std::string>>& ignored_;
  Guessing guessing_;
  const TableLayout* training_;
  TableLayout layout_;
};

}  // namespace

size_t TableLayout::inputs() const { return std::ranges::count(uses, Use::input); }

std::vector<std::string> TableLayout::input_names() const {
  std::vector<std::string> names;
  for (size_t i = 0; i < header.size(); ++i) {
    if (uses[i] == Use::input) names.push_back(header[i]);
  }
  return names;
}

std::string TableLayout::column_text(size_t column) const {
  return fmt::format("column {}{}", column + 1,
                     header.empty() ? "" : fmt::format(" ({})", quote(header[column])));
}

std::string TableLayout::left_out() const {
  std::vector<std::string> texts;
  for (size_t i = 0; i < columns(); ++i) {
    if (uses[i] == Use::input || uses[i] == Use::label) continue;
    if (uses[i] != Use::gap || (!header.empty() && !header[i].empty()))
      texts.push_back(column_text(i));
  }
  return texts.empty() ? "" : "left out of the inputs: " + join(texts, ", ");
}

std::string TableLayout::ignoring(size_t column, bool ignored) const {
  std::vector<std::string> names;
  for (size_t i = 0; i < columns(); ++i) {
    if (i == column ? !ignored : uses[i] != Use::ignored && uses[i] != Use::counter) continue;
    const std::string name = header.empty() ? "" : header[i];
    // Any other name might need quotes, in the job file or in the shell.
    const bool plain =
        is_name(name) && name.size() < 40 && std::ranges::count(header, name) == 1 &&
        std::ranges::all_of(name, [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; });
    names.push_back(plain ? name : std::to_string(i + 1));
  }
  return fmt::format("train.ignore to [{}]", join(names, ", "));
}

void TableLayout::refuse_column(uint64_t line, size_t column, std::string_view cause) const {
  refuse(line, fmt::format("{} {}; set {} to leave it out, or {} to make it an input",
                           column_text(column), cause, ignoring(column), ignoring(column, false)));
}

bool TableLayout::repeats_header(std::span<const std::string_view> cells) const {
  return !header.empty() && cells.size() >= header.size() && uncommented(cells[0]) == header[0] &&
         std::equal(header.begin() + 1, header.end(), cells.begin() + 1);
}

void TableLayout::refuse(uint64_t line, std::string_view cause) const {
  throw InputError("{}:{}: {}", path.native(), line, cause);
}

TableLayout find_layout(const fs::path& path, const TrainConfig& train, Guessing guessing,
                        const TableLayout* training) {
  return LayoutFinder(path, train, guessing, training).find();
}

}  // namespace sgang::engine
