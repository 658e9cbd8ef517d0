#pragma once

// Format 1 stored a job as a job file in JSON, with its defaults filled in. Nothing writes it now,
// so this reader never needs a new key.

#include "base/json.h"
#include "launcher/job/job_spec.h"

namespace sgang::spec {

// Takes the whole submission. Throws Error or Json::exception if it is damaged.
JobSpec read_format_1(const Json& submission);

// A file's content, as both formats store one that is not text.
std::string bytes_from_hex(const Json& hex);

}  // namespace sgang::spec
