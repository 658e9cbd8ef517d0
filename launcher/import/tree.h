#pragma once

// Builds a job file's tree. Each value keeps the place that it was translated from, so that the
// job's own checks still name a line of the manifest, or a flag.

#include <set>

#include "launcher/job/word_list.h"
#include "launcher/jobfile/overrides.h"
#include "launcher/yaml/node.h"

namespace sgang::import {

using spec::is_one_of;
using yaml::Location;
using yaml::Node;
using Words = std::vector<std::string>;

Node scalar(const Location& where, std::string text);
// For a key in which variables would expand.
Node literal(const Location& where, std::string_view text);
Node list_of(const Location& where, const Words& items);
Node map_at(const Location& where);
Words words_of(const Node& list);
// Null unless each key of a path such as "metadata.name" is there.
const Node* find_path(const Node& map, std::string_view path);

// Adds or replaces an entry. The path may name a section, as in "restart.max".
void put(Node& map, std::string_view path, Node value);
inline void put(Node& map, std::string_view path, const Location& where, const auto& value) {
  put(map, path, scalar(where, fmt::format("{}", value)));
}
// The same for a key that may hold dots.
void put_entry(Node& map, const std::string& key, Node value);
// Adds an item to the list under `key`.
void append(Node& map, const std::string& key, Node item);
// Null if there is none.
Node remove_entry(Node& map, std::string_view key);
// Compares the values alone, and not their locations.
bool same_value(const Node& one, const Node& other);

class Warnings {
 public:
  void add(const Location& where, std::string_view text);
  Words take() {
    seen_.clear();
    return std::exchange(lines_, {});
  }

 private:
  Words lines_;
  std::set<std::string> seen_;
};

}  // namespace sgang::import
