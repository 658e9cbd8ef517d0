#pragma once

#include <cmath>
#include <set>

#include "engine/data/csv_layout.h"

namespace sgang::engine {

// The last column is the label only by default. This refuses a table in which another column is
// as likely to be the label.
class LabelCheck {
 public:
  LabelCheck(const TableLayout& layout, size_t classes);

  void note(std::span<const float> inputs, int32_t label);
  // After the last row. `numeric` says whether the labels are numbers.
  void refuse_if_ambiguous(bool numeric) const;

 private:
  struct Candidate {
    size_t column = 0;
    size_t input = 0;
    bool named = false;
    std::set<int32_t> values;
  };

  bool is_likelier_than_last(const Candidate& candidate) const;
  // Whether the last column has the range of those in between, and the first has another.
  bool is_odd_one_out(const Candidate& candidate) const;
  // In lower case. Empty without a header.
  std::string name_of(size_t column) const;
  bool suggests_label(size_t column) const;
  // "pixel" of "pixel783".
  std::string_view stem(size_t column) const;

  const TableLayout& layout_;
  size_t classes_;
  std::vector<Candidate> candidates_;
  std::set<int32_t> labels_;
  // Of the inputs after the first, while all are whole numbers.
  std::optional<std::pair<float, float>> range_{{INFINITY, -INFINITY}};
};

}  // namespace sgang::engine
