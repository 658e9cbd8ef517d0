#pragma once

#include <set>

#include "launcher/spec/field.h"
#include "launcher/spec/job_file.h"

namespace sgang::spec {

// A DeepSpeed JSON file, which remembers the keys that were asked for. A key is a path such as
// "fp16.enabled".
class DeepSpeedFile {
 public:
  // `named_at` is the place to blame if the file cannot be read.
  DeepSpeedFile(const std::string& path, const yaml::Location& named_at);

  std::optional<Field> find(const std::string& key);
  // The same, unless it is "auto".
  std::optional<Field> value(const std::string& key);

  // Names each key that was never asked for.
  void warn_of_the_rest(JobFile& file) const;

  static bool is_auto(const Field& field);

 private:
  void warn_inside(const Field& section, JobFile& file) const;

  yaml::Node root_;
  std::set<std::string> asked_;
};

}  // namespace sgang::spec
