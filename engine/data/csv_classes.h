#pragma once

#include <unordered_map>

#include "engine/data/csv_layout.h"

namespace sgang::engine {

// The classes of a table whose labels are names, in the order of their appearance.
class ClassNames {
 public:
  // `known` is null, or else the sorted classes of the training data, which allows no others.
  ClassNames(const TableLayout& layout, size_t most, const std::vector<std::string>* known)
      : layout_(layout), most_(most), known_(known) {}

  int32_t place_of(std::string_view cell, uint64_t line);
  bool has(std::string_view cell) const { return places_.contains(std::string(cell)); }
  // After the last row: refuses a class that looks like a typo, a header or a summary.
  void refuse_strays(uint64_t last_line) const;
  std::vector<std::string> names() const;

 private:
  struct Class {
    std::string name;
    uint64_t line = 0;  // its first
    uint64_t rows = 0;
  };

  int32_t add(std::string name, uint64_t line);
  void note_likeness(int32_t place);
  void refuse_typo(const Class& rare) const;
  [[noreturn]] void refuse(const Class& one, std::string_view cause) const;
  [[noreturn]] void refuse_spelling(const Class& one, const Class& other) const;

  const TableLayout& layout_;
  size_t most_;
  const std::vector<std::string>* known_;
  std::vector<Class> classes_;
  std::unordered_map<std::string, int32_t> places_;      // by each cell, and by its name
  std::unordered_map<std::string, int32_t> folded_;      // the first of those that look alike
  std::unordered_map<std::string, int32_t> unaccented_;  // and of those that do but for accents
  // Two classes, unless one is `ratio` times as common as the other.
  struct Pair {
    int32_t first = 0;
    int32_t second = 0;
    uint64_t ratio = 0;
  };
  std::vector<Pair> pairs_;
};

}  // namespace sgang::engine
