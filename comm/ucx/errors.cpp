#include "comm/ucx/errors.h"

#include <ucs/debug/log_def.h>

#include <array>
#include <atomic>
#include <cstdio>
#include <mutex>

#include "base/error.h"
#include "base/text.h"
#include "comm/fabric/choice.h"
#include "comm/ucx/ports.h"

namespace sgang::comm::ucx {
namespace {

std::atomic<bool> out_of_locked_memory = false;

std::string locked_memory_error() {
  return fmt::format("UCX cannot register memory on {}: {}", own_ports(), fabric::memlock_advice());
}

ucs_log_func_rc_t filter_log(const char* /*file*/, unsigned /*line*/, const char* /*function*/,
                             ucs_log_level_t level, const ucs_log_component_config_t* /*component*/,
                             const char* format, va_list arguments) {
  if (level == UCS_LOG_LEVEL_ERROR) {
    std::array<char, 1024> text{};
    va_list copy;
    va_copy(copy, arguments);
    std::vsnprintf(text.data(), text.size(), format, copy);
    va_end(copy);
    // UCX returns no status for a pool of buffers that cannot grow, and logs each of its tries.
    const std::string_view line = text.data();
    const bool of_limit = line.find("ulimit -l") != std::string::npos;
    if (out_of_locked_memory && of_limit && worker_phase == WorkerPhase::creating) {
      // That call is now in a loop that has no other way out.
      log_line(locked_memory_error());
      std::_Exit(exit_bad_input);
    }
    if (out_of_locked_memory && (of_limit || line.starts_with("Failed to allocate memory pool")))
      return UCS_LOG_FUNC_RC_STOP;
    if (of_limit && !fabric::memlock_advice().empty()) out_of_locked_memory = true;
  }
  // A broken generation leaves messages unmatched and unsent, and UCX warns of each as it goes.
  return worker_phase == WorkerPhase::discarding && level == UCS_LOG_LEVEL_WARN
             ? UCS_LOG_FUNC_RC_STOP
             : UCS_LOG_FUNC_RC_CONTINUE;
}

}  // namespace

void watch_log() {
  static std::once_flag once;
  std::call_once(once, ucs_log_push_handler, filter_log);
}

void check(ucs_status_t status, const char* action) {
  if (status == UCS_OK) return;
  require_locked_memory();
  throw Error("UCX cannot {}: {}", action, ucs_status_string(status));
}

void require_locked_memory() {
  if (out_of_locked_memory) throw InputError("{}", locked_memory_error());
}

}  // namespace sgang::comm::ucx
