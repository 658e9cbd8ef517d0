#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "engine/data/formats.h"
#include "engine/data/numbers.h"

namespace sgang::engine {
namespace {

TableLayout layout_of(const Source& source, const TrainConfig& train,
                      const TrainingTable& training) {
  const TableLayout* const followed = training.layout ? &*training.layout : nullptr;
  TableLayout layout = find_layout(source.files[0], train, training.guessing, followed);
  if (followed == nullptr) return layout;
  const std::vector<std::string> ours = followed->input_names();
  const std::vector<std::string> theirs = layout.input_names();
  const auto [our, their] = std::ranges::mismatch(ours, theirs, {}, lower, lower);
  if (our == ours.end() || their == theirs.end()) return layout;
  throw InputError("{} has the column {} where the training data has {}", layout.path.native(),
                   quote(*their), quote(*our));
}

std::string mark_text(std::optional<DecimalMark> mark) {
  return mark ? std::string(1, static_cast<char>(*mark)) : "";
}

}  // namespace

DataSummary inspect_csv(const Source& source, const TrainConfig& train, bool is_test,
                        TrainingTable& training) {
  const TableLayout layout = layout_of(source, train, training);
  check_table_start(layout, train.classes);
  if (!is_test) training.layout = layout;
  return {{1, layout.inputs()}};
}

std::unique_ptr<Dataset> load_csv(const Source& source, const TrainConfig& train, bool is_test,
                                  TrainingTable& training, const fs::path& cache) {
  const TableLayout layout = layout_of(source, train, training);
  std::string uses;
  for (const TableLayout::Use use : layout.uses) uses += static_cast<char>(use);
  const CacheKey key{
      "table",
      source.files,
      {train.label,
       fmt::format("{} {} {} {}", train.classes, is_test, layout.first_line, layout.literal), uses,
       mark_text(training.reading.mark), join(training.reading.classes, "\n")}};
  // The notes are the names of the classes, and then the decimal mark.
  CacheEntry entry = cached(cache, key, [&](EntryWriter& writer) {
    TableReading reading = parse_table(layout, train.classes, is_test ? &training.reading : nullptr,
                                       !train.label.empty(), writer);
    reading.classes.push_back(mark_text(reading.mark));
    return reading.classes;
  });
  const std::string mark = entry.notes.back();
  entry.notes.pop_back();
  std::vector<std::string>& classes = training.reading.classes;
  if (!is_test) {
    training.layout = layout;
    if (!mark.empty()) training.reading.mark = static_cast<DecimalMark>(mark[0]);
    classes = entry.notes;
    std::ranges::sort(classes);
  }
  const size_t floats = layout.inputs() * sizeof(float);
  const size_t stride = floats + sizeof(int32_t);
  Numbers numbers{entry.size / stride,
                  {1, layout.inputs()},
                  {entry.bytes, 0, stride, {'f', sizeof(float)}},
                  {entry.bytes, floats, stride, {'i', sizeof(int32_t)}}};
  if (numbers.size == 0) throw InputError("{} holds a header and no samples", layout.path.native());
  for (const std::string& name : entry.notes) {
    numbers.classes.push_back(
        static_cast<int32_t>(std::ranges::lower_bound(classes, name) - classes.begin()));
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
