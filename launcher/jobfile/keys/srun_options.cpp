#include "launcher/jobfile/keys/srun_options.h"

#include <algorithm>
#include <set>

#include "base/text.h"
#include "launcher/command/srun_arguments.h"
#include "launcher/job/word_list.h"

namespace sgang::spec {
namespace {

std::string why_reserved(const std::string& name) {
  if (is_one_of(
          "nodes ntasks ntasks-per-node tasks-per-node cpus-per-task cpus-per-gpu gpus gres "
          "gpus-per-node gpus-per-socket gpus-per-task ntasks-per-gpu tres-per-task het-group "
          "pack-group",
          name)) {
    return "the roles decide it";
  }
  if (is_one_of("no-kill kill-on-bad-exit wait", name))
    return "the restart keys decide what ends the ranks";
  if (name == "chdir") return "use workdir";
  if (name == "multi-prog") return "give each role its command";
  if (is_one_of("bcast async help usage version test-only jobid clusters interactive", name)) {
    return "sgang cannot follow such a step";
  }
  return "";
}

}  // namespace

SlurmOptions read_srun_options(const Field& section) {
  SlurmOptions options;
  std::set<std::string> seen;
  for (const Field& field : section.entries()) {
    const yaml::Location& where = field.node().key_location;
    std::string name = field.node().key;
    const bool verbatim = name.starts_with("--") && name.size() > 2;
    if (verbatim) name.erase(0, 2);
    if (!verbatim) std::ranges::replace(name, '_', '-');
    const SrunOption* const known = find_srun_option(name);
    if (known == nullptr && !verbatim) {
      std::vector<std::string> names;
      for (const SrunOption& other : srun_options()) names.push_back(other.name);
      if (nearest(name, names)) field.unknown(names);
      where.refuse("srun has no option {}; write one that your site adds as \"--{}\"", quote(name),
                   name);
    }
    if (const std::string why = why_reserved(name); !why.empty()) {
      where.refuse("{} cannot be set: {}", field.path(), why);
    }
    if (!seen.insert(name).second) where.refuse("duplicate key {}", quote(name));
    const Takes takes = known != nullptr ? known->takes : Takes::optional_value;
    if (field.is(yaml::Node::Kind::null)) {
      if (takes == Takes::value) continue;
      where.refuse("{} needs a value, such as true", field.path());
    }
    if (takes == Takes::nothing || (takes != Takes::value && field.looks_boolean())) {
      if (field.boolean()) options.push_back({name});
    } else {
      options.push_back({name, field.joined_line()});
    }
  }
  return options;
}

}  // namespace sgang::spec
