#pragma once

#include <set>

#include "launcher/jobfile/field.h"
#include "launcher/jobfile/job_file.h"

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
  const yaml::Node& root() const { return root_; }

  // Refuses each key that was never asked for, unless leaving it out changes no result.
  void check_the_rest(JobFile& file) const;

  static bool is_auto(const Field& field);

 private:
  void check_inside(const Field& section, JobFile& file) const;
  [[noreturn]] void refuse_unknown(const Field& field, const std::string& prefix) const;

  yaml::Node root_;
  std::set<std::string> asked_;
};

}  // namespace sgang::spec
