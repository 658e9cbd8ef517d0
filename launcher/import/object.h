#pragma once

#include <optional>

#include "launcher/import/tree.h"
#include "launcher/jobfile/field.h"

namespace sgang::import {

using spec::Field;

// Without case, "_" and "-": early operators and old flags spelled their names in all these ways.
std::string folded(std::string_view name);

// What to do about keys that nothing has read.
struct Unread {
  enum class Action : uint8_t { warn, refuse };

  Action action;
  std::string_view names;  // divided by spaces; "*" for any
  std::string_view why;
};
inline Unread ignored(std::string_view names,
                      std::string_view why = "it has no meaning under Slurm") {
  return {Unread::Action::warn, names, why};
}
inline Unread refused(std::string_view names, std::string_view why) {
  return {Unread::Action::refuse, names, why};
}

// A map in a manifest. It remembers which keys were read, so that none is dropped in silence.
class Object {
 public:
  Object(Field field, Warnings& warnings);

  const Location& where() const;
  const std::string& path() const { return field_.path(); }
  Warnings& warnings() const { return *warnings_; }
  bool empty() const { return field_.node().children.empty(); }

  // Nothing if the key is absent or null.
  std::optional<Field> take(std::string_view key);
  Field require(std::string_view key);
  std::string text(std::string_view key, std::string_view fallback = "");
  bool is_true(std::string_view key);
  // These are empty if the key is absent.
  Object object(std::string_view key);
  std::vector<Field> list(std::string_view key);
  std::vector<Object> objects(std::string_view key);
  // Of a map whose keys are the user's own.
  std::vector<Field> entries(std::string_view key);

  // Applies the first rule that names it to each key that is left, and refuses one that has none.
  void finish(std::initializer_list<Unread> rules = {}) const;

 private:
  Field field_;
  Warnings* warnings_;
  Words asked_;
  std::vector<const Node*> taken_;
};

inline const Location& place_of(const Field& field) { return field.node().location; }
void warn_ignored(Warnings& warnings, const Field& field, std::string_view why);

}  // namespace sgang::import
