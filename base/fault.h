#pragma once

#include <string_view>

namespace sgang {

// Lets a test kill or freeze a process at a moment that no outside signal could hit. It does
// nothing unless SGANG_FAULTS holds MEMBER:POINT:COUNT[:stop] entries, separated by commas: the
// process whose SGANG_MEMBER is MEMBER (0 if it has none) gets SIGKILL, or SIGSTOP, on passing
// POINT for the COUNTth time.
void fault_point(std::string_view point);

}  // namespace sgang
