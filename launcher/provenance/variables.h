#pragma once

// Which variables a job reads, and which of those decide its result.

#include <set>

#include "launcher/process/process.h"

namespace sgang::provenance {

bool affects_result(const std::string& variable);
// Scripts read these to find their tools, and each login has them a little otherwise.
bool locates_tools(const std::string& variable);

// Those in `$NAME`, `${NAME}`, `environ["NAME"]`, `environ.get("NAME")` and `getenv("NAME")`.
std::set<std::string> variables_read_by(std::string_view text);

// Near enough to what a shell would make of `~/`, `$NAME` and `${NAME}` to find files by.
std::string with_variables(std::string_view text, const process::Environment& environment);

}  // namespace sgang::provenance
