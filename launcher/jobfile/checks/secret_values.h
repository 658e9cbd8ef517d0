#pragma once

// Recognises a secret that the user's shell has put into a command, as with `--token $TOKEN`.

#include <map>

#include "launcher/job/expand.h"
#include "launcher/job/job_spec.h"

namespace sgang::spec {

// Whether or not the job lists it. Not such as PAD_TOKEN or SORT_KEY.
bool is_well_known_secret(std::string_view name);

// The values of the job's secrets and of the well-known ones, as far as this host has them.
class SecretValues {
 public:
  SecretValues(const JobSpec& job, const Environment& environment);

  std::optional<std::string> name_of_one_in(std::string_view text) const;

 private:
  void add(const std::string& name, const std::string& value);

  std::map<std::string, std::string, std::less<>> names_;  // by value; none begins another
};

}  // namespace sgang::spec
