#pragma once

// How the values of a job's secrets get from the submitter to the nodes.

#include "launcher/job/expand.h"
#include "launcher/job/job_spec.h"

namespace sgang::spec {

// Carries them in the job's environment, which Slurm keeps across requeues. Only sgang's own
// processes get it.
inline constexpr const char* secrets_variable = "SGANG_SECRETS";

// The job's and its roles'.
std::vector<const Volume*> all_volumes(const JobSpec& job);
// Those that some role runs in.
std::vector<const Image*> all_images(const JobSpec& job);

// The secrets that the nodes need: all except the login for the job's code.
std::vector<const Secret*> secrets_for_nodes(const JobSpec& job);
bool has_secrets_to_carry(const JobSpec& job);
// The value for `secrets_variable`. A file's secret is not in it: the nodes read the file.
std::string pack_secrets(const JobSpec& job, const Environment& environment);

// The value of a secret that is not in a file: its own, or the packed one, or its variable's.
std::optional<std::string> find_secret_value(const Secret& secret, const Environment& environment);

}  // namespace sgang::spec
