#pragma once

namespace sgang::comm::ucx {

// On being loaded, UCX takes SIGHUP for its debugging, and the signals of a crash for a backtrace.
// These give each back to the handler that it had, unless a UCX_* variable asks for it.
void release_hangup();
void release_crash_signals();

}  // namespace sgang::comm::ucx
