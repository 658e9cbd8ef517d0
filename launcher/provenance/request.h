#pragma once

// What a job asks for, as far as that decides its result. The engine's own settings are not here,
// since each of its checkpoints has them.

#include "launcher/provenance/code.h"
#include "launcher/store/environment.h"

namespace sgang::provenance {

using Values = std::map<std::string, std::string>;

struct Request {
  // The commands, `env`, where the ranks start and the volumes, by key. Paths are from the project.
  Values settings;
  // A digest of each variable that these, or the code, take from the submitter. Empty for none.
  Values variables;
  std::string program;
  Values code;
  std::set<std::string> configs;
  std::set<std::string> inputs;
};

// `submitted` is the submitter's environment, if that is known, and `environment` the present one.
Request request_of(const spec::JobSpec& job, const process::Environment& environment,
                   const std::optional<store::EnvironmentDigests>& submitted,
                   const fs::path& checkpoints, int64_t as_of_ms = INT64_MAX);

// Such as `env.LR was "0.1", and is now "0.2"`, for each setting and variable that differs.
std::vector<std::string> changed_settings(const Request& before, const Request& now);
// The files that both have, with other contents.
std::vector<std::string> changed_code(const Request& before, const Request& now);

}  // namespace sgang::provenance
