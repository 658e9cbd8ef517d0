#include "comm/ucx/signals.h"

#include <dlfcn.h>
#include <ucs/debug/debug.h>

#include <csignal>

#include "base/text.h"

namespace sgang::comm::ucx {
namespace {

// If another library loaded UCX earlier, the program may have set its own handler since.
void release_signal(int number) {
  struct sigaction action{};
  Dl_info owner{};
  if (::sigaction(number, nullptr, &action) == 0 &&
      ::dladdr(reinterpret_cast<void*>(action.sa_handler), &owner) != 0 &&
      std::string_view(owner.dli_fname).find("libucs") != std::string::npos) {
    ucs_debug_disable_signal(number);
  }
}

}  // namespace

void release_hangup() {
  if (!get_env("UCX_DEBUG_SIGNO")) release_signal(SIGHUP);
}

void release_crash_signals() {
  if (get_env("UCX_HANDLE_ERRORS") || get_env("UCX_ERROR_SIGNALS")) return;
  for (const int number : {SIGILL, SIGSEGV, SIGBUS, SIGFPE}) release_signal(number);
}

}  // namespace sgang::comm::ucx
