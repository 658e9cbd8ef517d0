#pragma once

// Reads the values of a job's secrets, from files or from the environment.

#include "launcher/job/secrets.h"

namespace sgang::spec {

// Throws InputError if there is no value.
std::string secret_bytes(const Secret& secret, const Environment& environment);
// Without the line end and the byte order mark that an editor gives a file. Empty for no secret.
std::string secret_text(const Secret& secret, const Environment& environment);

// Sets each variable, from the values that `source` has.
void apply_secrets(const SecretVariables& secrets, const Environment& source,
                   Environment& environment);

}  // namespace sgang::spec
