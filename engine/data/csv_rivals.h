#pragma once

#include <cmath>
#include <set>

#include "engine/data/csv_layout.h"

namespace sgang::engine {

// The last column is the label only by default, so another that could be one is worth a look.
class RivalLabels {
 public:
  RivalLabels(const TableLayout& layout, size_t classes);

  void note(std::span<const float> inputs, int32_t label);
  // After the last row. `numeric` says whether the labels are numbers.
  void refuse(bool numeric) const;

 private:
  struct Rival {
    size_t column = 0;
    size_t input = 0;
    bool named = false;
    std::set<int32_t> values;
  };

  bool outdoes_last(const Rival& rival) const;
  // Whether the last column has the range of those in between, and the first has another.
  bool is_odd_one_out(const Rival& rival) const;
  // In lower case. Empty without a header.
  std::string name_of(size_t column) const;
  bool suggests_label(size_t column) const;
  // "pixel" of "pixel783".
  std::string_view stem(size_t column) const;

  const TableLayout& layout_;
  size_t classes_;
  std::vector<Rival> rivals_;
  std::set<int32_t> labels_;
  // Of the inputs after the first, while all are whole numbers.
  std::optional<std::pair<float, float>> range_{{INFINITY, -INFINITY}};
};

}  // namespace sgang::engine
