#pragma once

#include "base/enum_names.h"
#include "launcher/job/units.h"
#include "launcher/yaml/node.h"

namespace sgang::spec {

// A value in a job file, read as the type that its key calls for, or refused.
class Field {
 public:
  Field(const yaml::Node& node, std::string path) : node_(&node), path_(std::move(path)) {}

  const yaml::Node& node() const { return *node_; }
  const std::string& path() const { return path_; }
  bool is(yaml::Node::Kind kind) const { return node_->kind == kind; }

  // "PATH must be <wanted>, not <what it is>".
  [[noreturn]] void expected(std::string_view wanted) const;
  // "unknown key ..." for this entry of a map, with the nearest of `names`.
  [[noreturn]] void unknown(const std::vector<std::string>& names) const;

  std::string text() const;
  // Text in which variables will expand.
  std::string expandable() const;
  // Made absolute from `directory`, unless it starts with a variable.
  std::string file_path(const std::string& directory) const;
  bool looks_boolean() const;
  bool boolean() const;
  // Text, or a list joined with commas: one line, and not empty.
  std::string joined_line() const;
  uint64_t whole(uint64_t least, uint64_t most) const;
  int count(int least, int most) const;
  double real() const;
  // One of `names`, in any case.
  std::string choice(const std::vector<std::string>& names) const;
  template <NamedEnum Enum>
  Enum choice() const {
    return parse_enum<Enum>(choice(enum_names<Enum>()));
  }
  Seconds duration() const;
  Mebibytes memory() const;
  std::vector<Field> items() const;
  std::vector<Field> entries() const;

 private:
  std::string_view scalar(std::string_view wanted) const;

  const yaml::Node* node_;
  std::string path_;
};

}  // namespace sgang::spec
