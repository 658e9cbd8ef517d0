#pragma once

#include <map>

#include "base/file.h"
#include "launcher/job/expand.h"
#include "launcher/jobfile/overrides.h"
#include "launcher/jobfile/site.h"
#include "launcher/yaml/node.h"

namespace sgang::spec {

// A job with the text that it came from, so that a later check can still name a line.
struct JobFile {
  JobSpec job;
  yaml::Node root;

  int spread_over = 0;  // the nodes that a launcher asks for, where no role can say it
  // Its GPUs are a launcher's, which would run on CPUs where there are none.
  bool gpus_implied = false;
  std::vector<std::string> warnings;
  bool translated = false;  // from another tool's words

  void warn(const yaml::Location& where, std::string_view text) {
    warnings.push_back(fmt::format("{}: warning: {}", where.text(), text));
  }
  bool given(std::initializer_list<std::string_view> path) const;
  // Where a key such as "train.data" is, or else the nearest section above it.
  yaml::Location where(std::string_view path) const;
};

struct ReadOptions {
  std::vector<std::string> overrides;  // KEY=VALUE
  fs::path checkpoint_root;            // the default checkpoint.dir is NAME in here
  std::vector<Flag> flags;
  Site site;
  Environment environment;  // for the paths of files that are read along with the job
};

struct SourceFile {
  std::string text;
  fs::path directory;  // where its relative paths start
};

// These throw InputError, as "file:line:column: cause".
SourceFile read_source(const fs::path& path);
JobFile parse_job(std::string_view text, const std::string& source, const fs::path& directory,
                  const ReadOptions& options);
JobFile job_from_tree(yaml::Node root, const fs::path& directory, const ReadOptions& options);
// Reads the tree as it is: with no overrides and nothing from the site, and without the checks of
// secrets and sizes.
JobFile read_job(yaml::Node root, const fs::path& directory, const fs::path& checkpoint_root,
                 const Environment& environment = {});

}  // namespace sgang::spec
