#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "base/error.h"
#include "base/text.h"
#include "engine/data/csv_rows.h"
#include "engine/data/formats.h"
#include "engine/data/numbers.h"

namespace sgang::engine {
namespace {

using Names = std::vector<std::string>;

bool is_one_of(std::string_view cell, std::initializer_list<std::string_view> words) {
  return cell.size() < 12 && std::ranges::find(words, lower(cell)) != words.end();
}

bool is_missing(std::string_view cell) {
  return is_one_of(cell, {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "?", "-"});
}

// With either decimal mark.
std::optional<double> cell_number(std::string_view cell) {
  if (cell.size() == 1 && cell[0] >= '0' && cell[0] <= '9') return cell[0] - '0';
  if (const auto value = to_number<double>(cell)) return value;
  if (is_one_of(cell, {"true", "false"})) return cell.size() == 4 ? 1 : 0;
  std::string plain(cell);
  if (plain.starts_with('+')) plain.erase(0, 1);
  if (plain.starts_with("\u2212")) plain.replace(0, 3, "-");
  std::ranges::replace(plain, ',', '.');
  return to_number<double>(plain);
}

bool is_name(std::string_view cell) { return !is_missing(cell) && !cell_number(cell); }

// Which column is what, as the first two rows show.
struct TableLayout {
  TableLayout(const fs::path& path, const std::string& wanted) {
    CsvRows rows(path);
    if (!rows.next()) throw InputError("{} holds no rows", path.native());
    Names first(rows.cells().begin(), rows.cells().end());
    const std::string where = fmt::format("{}:{}", path.native(), rows.line());
    const Names second = rows.next() ? Names(rows.cells().begin(), rows.cells().end()) : first;
    // numpy.savetxt writes its header as a comment.
    if (first[0].starts_with("# ")) first[0].erase(0, 2);
    // A separator that ends every row.
    while (first.back().empty() && first.size() > 1 &&
           (second.size() < first.size() || second[first.size() - 1].empty())) {
      first.pop_back();
    }
    columns = first.size();
    if (std::ranges::count_if(first, [](const std::string& cell) { return !cell.empty(); }) < 2 &&
        (columns < 2 || is_name(first[0]))) {
      throw InputError(
          "{}: this row has one column; a table has inputs and a label, separated by "
          "commas, semicolons or tabs, and no title above them",
          where);
    }
    const bool named = choose_label(first, wanted, where);
    if (!named && !is_header(first, second)) return;
    header = std::move(first);
    // pandas and R write the rows' numbers under no name.
    if (label != 0 && columns > 2 && is_one_of(header[0], {"", "unnamed: 0"})) first_input = 1;
  }

  size_t inputs() const { return columns - first_input - 1; }
  Names input_names() const {
    Names names;
    for (size_t i = first_input; i < header.size(); ++i) {
      if (i != label) names.push_back(header[i]);
    }
    return names;
  }
  std::string column_text(size_t column) const {
    return fmt::format("column {}{}", column + 1,
                       header.empty() ? "" : fmt::format(" ({})", quote(header[column])));
  }

  Names header;  // empty if there is none
  size_t columns = 0;
  size_t first_input = 0;
  size_t label = 0;

 private:
  // True if it was found by a name, so that the first row must be a header.
  bool choose_label(const Names& first, const std::string& wanted, const std::string& where) {
    const auto number = to_number<int64_t>(wanted);
    std::vector<size_t> found;
    for (size_t i = 0; i < columns && !number; ++i) {
      if (wanted.empty() ? is_one_of(first[i], {"label", "labels", "class", "target"})
                         : lower(first[i]) == lower(wanted)) {
        found.push_back(i);
      }
    }
    if (found.size() > 1 && std::ranges::count(first, wanted) == 1 && !wanted.empty()) {
      found = {static_cast<size_t>(std::ranges::find(first, wanted) - first.begin())};
    }
    if (found.size() > 1) {
      throw InputError(
          "{}: columns {} and {} could both be the label; set train.label to the "
          "number of one",
          where, found[0] + 1, found[1] + 1);
    }
    if (!found.empty() || wanted.empty()) {
      label = found.empty() ? columns - 1 : found[0];
      return !found.empty();
    }
    if (!number) {
      throw InputError(
          "{}: train.label is {}, and no column has that name; {}", where, quote(wanted),
          columns <= 20 || nearest(wanted, first) ? suggest(wanted, first) : "give its number");
    }
    const auto count = static_cast<int64_t>(columns);
    if (*number == 0 || *number > count || *number < -count) {
      throw InputError("{}: train.label is {}, but the columns are 1 to {}, or -1 for the last",
                       where, *number, columns);
    }
    label = *number > 0 ? *number - 1 : count + *number;
    return false;
  }

  bool is_header(const Names& first, const Names& second) const {
    size_t names = 0;
    size_t numbers = 0;
    // pandas numbers the columns that have no names.
    const size_t start = first[0].empty() ? 1 : 0;
    bool counts_up = columns - start >= 4;
    for (size_t i = start; i < columns; ++i) {
      counts_up = counts_up && first[i] == std::to_string(i - start);
      if (i == label) continue;
      names += is_name(first[i]) ? 1 : 0;
      numbers += cell_number(first[i]) ? 1 : 0;
    }
    return counts_up || names > numbers ||
           (is_name(first[label]) && label < second.size() && cell_number(second[label]));
  }
};

// Turns rows into samples: each one's floats, then its label in 32 bits. A class that has a name is
// stored as its place in the order of appearance.
class TableParser {
 public:
  TableParser(const fs::path& path, const TrainConfig& train)
      : path_(path), layout_(path, train.label), rows_(path), classes_(train.classes) {
    if (!layout_.header.empty()) rows_.next();
    if (!rows_.next()) throw InputError("{} holds a header and no samples", path.native());
    named_ = layout_.label < rows_.cells().size() && is_name(rows_.cells()[layout_.label]);
  }

  const TableLayout& layout() const { return layout_; }
  const Names& class_names() const { return names_; }

  void check_start() {
    do {
      parse_row();
    } while (rows_.bytes_read() < block_bytes && rows_.next());
  }

  // True if the labels are not all the same.
  bool parse_all(EntryWriter& writer) {
    bool varied = false;
    std::optional<int32_t> last;
    do {
      const int32_t label = parse_row();
      writer.write(values_.data(), values_.size() * sizeof(float));
      writer.write(&label, sizeof label);
      varied = varied || label != last.value_or(label);
      last = label;
    } while (rows_.next());
    if (!comma_.cell.empty() && !comma_is_decimal_ && rows_.separator() != ';') {
      throw InputError(
          "{}:{}: the comma in {} may mark decimals or thousands; write numbers with a "
          "decimal point and no grouping",
          path_.native(), comma_.line, quote(comma_.cell));
    }
    return varied;
  }

 private:
  struct Sighting {
    std::string cell;
    uint64_t line = 0;
  };

  int32_t parse_row() {
    const std::vector<std::string_view>& cells = rows_.cells();
    size_t count = cells.size();
    while (count > layout_.columns && cells[count - 1].empty()) --count;
    if (count != layout_.columns) {
      rows_.refuse(fmt::format("this row has {}, and the first has {}", counted(count, "column"),
                               layout_.columns));
    }
    values_.clear();
    for (size_t column = layout_.first_input; column < count; ++column) {
      if (column != layout_.label) values_.push_back(static_cast<float>(number_in(column)));
    }
    if (named_) return named_class(cells[layout_.label]);
    const double label = number_in(layout_.label);
    if (const std::string fault = label_fault(label, classes_); !fault.empty()) {
      rows_.refuse(
          fmt::format("{} has the label {}{}", layout_.column_text(layout_.label), label, fault));
    }
    return static_cast<int32_t>(label);
  }

  [[noreturn]] void refuse_cell(size_t column, std::string_view cause) const {
    const std::string_view cell = rows_.cells()[column];
    rows_.refuse(fmt::format("{} {}", layout_.column_text(column),
                             cell.empty() ? "is empty; fill it in, or remove the row"
                                          : fmt::format("holds {}, {}", quote(cell), cause)));
  }

  double number_in(size_t column) {
    const std::string_view cell = rows_.cells()[column];
    const auto value = cell_number(cell);
    if (!value || !std::isfinite(static_cast<float>(*value))) {
      refuse_cell(column, is_missing(cell) ? "a missing value; fill it in, or remove the row"
                          : value          ? "which is infinite as a 32-bit float"
                                           : "which is not a number");
    }
    for (size_t i = 0; i < cell.size(); ++i) {
      if (cell[i] == '.' || cell[i] == ',') note_mark(column, cell, i, *value);
    }
    return *value;
  }

  void note_mark(size_t column, std::string_view cell, size_t at, double value) {
    const bool comma = cell[at] == ',';
    Sighting& same = comma ? comma_ : point_;
    const Sighting& other = comma ? point_ : comma_;
    if (!other.cell.empty()) {
      refuse_cell(column, fmt::format("but line {} has {}; use one decimal mark, and no grouping",
                                      other.line, quote(other.cell)));
    }
    if (same.cell.empty()) same = {std::string(cell), rows_.line()};
    if (comma && (cell.size() - at != 4 || std::abs(value) < 1)) comma_is_decimal_ = true;
  }

  int32_t named_class(std::string_view cell) {
    if (is_missing(cell)) refuse_cell(layout_.label, "a missing value; remove the row");
    if (cell.size() > 256) refuse_cell(layout_.label, "past the limit of 256 bytes for a name");
    std::string name(cell);
    for (size_t at = 0; (at = name.find("\u00A0", at)) != std::string::npos;)
      name.replace(at, 2, " ");
    const auto [entry, added] = places_.try_emplace(name, names_.size());
    if (added && names_.size() == classes_) {
      refuse_cell(layout_.label, fmt::format("which makes {} classes, but train.classes is {}",
                                             classes_ + 1, classes_));
    }
    if (added) names_.push_back(name);
    return entry->second;
  }

  fs::path path_;
  TableLayout layout_;
  CsvRows rows_;
  size_t classes_;
  bool named_ = false;
  std::vector<float> values_;
  Names names_;
  std::unordered_map<std::string, int32_t> places_;
  Sighting comma_;
  Sighting point_;
  bool comma_is_decimal_ = false;
};

void require_same_columns(const fs::path& path, const Names& train, const Names& test) {
  if (train.empty() || test.empty()) return;
  const auto [ours, theirs] = std::ranges::mismatch(train, test, {}, lower, lower);
  if (ours == train.end() || theirs == test.end()) return;
  throw InputError("{} has the column {} where the training data has {}", path.native(),
                   quote(*theirs), quote(*ours));
}

}  // namespace

Glance glance_at_csv(const Source& source, const TrainConfig& train) {
  TableParser parser(source.files[0], train);
  parser.check_start();
  return {{1, parser.layout().inputs()}};
}

std::unique_ptr<Dataset> load_csv(const Source& source, const TrainConfig& train, bool is_test,
                                  TableNames& names, const fs::path& cache) {
  const fs::path& path = source.files[0];
  TableParser parser(path, train);
  const TableLayout& layout = parser.layout();
  if (is_test) require_same_columns(path, names.columns, layout.input_names());
  const CacheKey key{
      "table", source.files, {train.label, fmt::format("{} {}", train.classes, is_test)}};
  const CacheEntry entry = cached(cache, key, [&](EntryWriter& writer) {
    // As in a file of pixels that has its label first, and no header to say so.
    if (!parser.parse_all(writer) && !is_test && train.label.empty()) {
      throw InputError(
          "{}: {} is taken for the label, but is the same in every row; set train.label",
          path.native(), layout.column_text(layout.label));
    }
    return parser.class_names();
  });
  if (!is_test) {
    names = {layout.input_names(), entry.notes, layout.column_text(layout.label)};
    std::ranges::sort(names.classes);
  }
  if (entry.notes.empty() && !names.classes.empty()) {
    throw InputError("{} has numbers for labels, and the training data has names", path.native());
  }
  const size_t floats = layout.inputs() * sizeof(float);
  const size_t stride = floats + sizeof(int32_t);
  Numbers numbers{entry.size / stride,
                  {1, layout.inputs()},
                  {entry.bytes, 0, stride, {'f', sizeof(float)}},
                  {entry.bytes, floats, stride, {'i', sizeof(int32_t)}}};
  for (const std::string& name : entry.notes) {
    const auto found = std::ranges::lower_bound(names.classes, name);
    if (found == names.classes.end() || *found != name) {
      throw InputError("{} has the class {}, which the training data has not", path.native(),
                       quote(name));
    }
    numbers.classes.push_back(static_cast<int32_t>(found - names.classes.begin()));
  }
  numbers.checksum = shaped_checksum(
      numbers.classes.empty()
          ? entry.checksum
          : XXH3_64bits_withSeed(numbers.classes.data(), numbers.classes.size() * sizeof(int32_t),
                                 entry.checksum),
      numbers.shape);
  return make_dataset(std::move(numbers));
}

}  // namespace sgang::engine
