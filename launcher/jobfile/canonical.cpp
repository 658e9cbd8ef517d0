#include "launcher/jobfile/canonical.h"

#include "base/text.h"
#include "launcher/jobfile/keys/keys.h"

namespace sgang::spec {

std::string canonical_job(const JobSpec& job) {
  JobSpec copy = job;  // a key's Target is not const
  Json json;
  for (const Key& key : keys()) {
    if (key.path.starts_with("train.") && !job.train) continue;
    std::vector<std::string> path = split(key.path, '.');
    const bool per_role = path.front() == "roles";
    for (Role& role : copy.roles) {
      if (per_role) path[1] = role.name;
      if (Json value = key.write({copy, role}); !value.is_null()) {
        Json* slot = &json;
        for (const std::string& name : path) slot = &(*slot)[name];
        *slot = std::move(value);
      }
      if (!per_role) break;
    }
  }
  return dump_json(json);
}

}  // namespace sgang::spec
