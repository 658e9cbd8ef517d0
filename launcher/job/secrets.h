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

// Throws InputError if there is no value.
std::string secret_bytes(const Secret& secret, const Environment& environment);
// Without the line end and the byte order mark that an editor gives a file. Empty for no secret.
std::string secret_text(const Secret& secret, const Environment& environment);

// Sets each variable, from the values that `source` has.
void apply_secrets(const SecretVariables& secrets, const Environment& source,
                   Environment& environment);

}  // namespace sgang::spec
