#pragma once

// The keys of DeepSpeed 0.20, and of its earlier releases, that the engine has no setting for.

#include "launcher/jobfile/field.h"

namespace sgang::spec {

// Whether the key, such as "zero_optimization.overlap_comm", tunes only speed, memory or logging.
bool only_tunes(const std::string& path);
// For a key that can change the result: refuses it unless it asks for what the engine does anyway.
// False if it is not one of those.
bool require_neutral(const Field& field);
// The names of both kinds directly inside a section, such as "fp16." or "".
std::vector<std::string> unread_keys_in(const std::string& prefix);

}  // namespace sgang::spec
