#include "engine/data/csv_label_check.h"

#include "base/error.h"
#include "base/text.h"
#include "engine/data/csv_cells.h"
#include "engine/data/numbers.h"

namespace sgang::engine {
namespace {

bool runs_from_zero(const std::set<int32_t>& values) {
  return static_cast<size_t>(*values.rbegin()) + 1 == values.size();
}

// As often the name of an input as of a label.
bool may_name_a_label(std::string_view name) {
  return is_one_of(
      name, {"action",  "activity", "approved",  "attrition", "bought",  "churn",   "churned",
             "clicked", "cluster",  "condition", "default",   "disease", "emotion", "exited",
             "failure", "fraud",    "genre",     "gesture",   "grade",   "group",   "level",
             "passed",  "priority", "purchased", "quality",   "rank",    "rating",  "risk",
             "score",   "segment",  "sentiment", "severity",  "spam",    "stage",   "stars",
             "state",   "status",   "type",      "variety"});
}

}  // namespace

LabelCheck::LabelCheck(const TableLayout& layout, size_t classes)
    : layout_(layout), classes_(classes) {
  if (!layout.label_guessed || layout.literal || suggests_label(layout.label)) return;
  size_t input = 0;
  for (size_t column = 0; column < layout.columns() && candidates_.size() < 8; ++column) {
    if (layout.uses[column] != TableLayout::Use::input) continue;
    const bool named =
        suggests_label(column) || (input == 0 && stem(column) != stem(layout.label) &&
                                   stem(layout.label) == stem(layout.label - 1));
    // One of a series, such as x1 beside x2, is an input.
    const bool serial = !layout.header.empty() &&
                        stem(column) == stem(column + 1 < layout.columns() ? column + 1 : column);
    if (named || (input == 0 && !serial)) candidates_.push_back({column, input, named});
    ++input;
  }
}

void LabelCheck::note(std::span<const float> inputs, int32_t label) {
  labels_.insert(label);
  std::erase_if(candidates_, [&](const Candidate& candidate) {
    return !label_fault(inputs[candidate.input], classes_).empty();
  });
  for (Candidate& candidate : candidates_)
    candidate.values.insert(static_cast<int32_t>(inputs[candidate.input]));
  if (candidates_.empty()) return;
  for (size_t i = 1; i < inputs.size() && range_; ++i) {
    range_ = {std::min(range_->first, inputs[i]), std::max(range_->second, inputs[i])};
    if (inputs[i] != std::floor(inputs[i])) range_.reset();
  }
}

void LabelCheck::refuse_if_ambiguous(bool numeric) const {
  const std::string label = layout_.column_text(layout_.label);
  // As in a file of pixels that has its label first, and no header to say so.
  if (labels_.size() == 1) {
    throw InputError("{}: {} is taken for the label, but is the same in every row; set train.label",
                     layout_.path.native(), label);
  }
  for (const Candidate& candidate : candidates_) {
    if (!numeric || candidate.values.size() < 2 ||
        (!candidate.named && !is_likelier_than_last(candidate)))
      continue;
    layout_.refuse(
        layout_.first_line,
        fmt::format("{} could be the label as well as the last, {}; set train.label to {} or {}",
                    layout_.column_text(candidate.column), label, candidate.column + 1,
                    layout_.label + 1));
  }
}

bool LabelCheck::is_likelier_than_last(const Candidate& candidate) const {
  if (may_name_a_label(name_of(layout_.label))) return false;
  const std::string name = name_of(candidate.column);
  const bool is_sex = is_one_of(name, {"sex", "gender", "male", "female", "is_male", "is_female"});
  if (!is_sex && is_odd_one_out(candidate)) return true;
  // Among that many columns, a last one of 0 and 1 may be a pixel.
  constexpr size_t image = 64;
  const bool yes_or_no =
      labels_.size() == 2 && runs_from_zero(labels_) && layout_.columns() < image;
  if (yes_or_no) return false;
  if (candidate.values.size() == classes_ && labels_.size() < classes_) return true;
  if (candidate.values.size() >= labels_.size()) return false;
  return may_name_a_label(name) ||
         (!is_sex && runs_from_zero(candidate.values) && !runs_from_zero(labels_));
}

bool LabelCheck::is_odd_one_out(const Candidate& candidate) const {
  const auto range_of = [](const std::set<int32_t>& values) {
    return std::pair<float, float>(*values.begin(), *values.rbegin());
  };
  return layout_.inputs() > 3 && range_ == range_of(labels_) &&
         range_ != range_of(candidate.values);
}

std::string LabelCheck::name_of(size_t column) const {
  return layout_.header.empty() ? "" : lower(layout_.header[column].substr(0, 100));
}

bool LabelCheck::suggests_label(size_t column) const {
  const std::string name = name_of(column);
  const auto mentions = [&](std::string_view word) { return name.find(word) != std::string::npos; };
  // Beside x, y is a coordinate.
  const bool is_y = name == "y" && (column == 0 || name_of(column - 1) != "x");
  // Among the inputs, class_size is no label.
  return is_y || mentions("label") || mentions("target") ||
         (column == layout_.label && name.starts_with("class")) ||
         is_one_of(name, {"category", "class_id", "class_index", "classe", "classes", "classid",
                          "classification", "diagnosis", "digit", "kind", "out", "outcome",
                          "output", "response", "result", "species", "survived"});
}

std::string_view LabelCheck::stem(size_t column) const {
  if (layout_.header.empty()) return {};
  const std::string_view name = layout_.header[column];
  return name.substr(0, name.find_last_not_of("0123456789") + 1);
}

}  // namespace sgang::engine
