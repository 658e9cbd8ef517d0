#include "base/fault.h"

#include <atomic>
#include <csignal>
#include <list>

#include "base/text.h"

namespace sgang {
namespace {

struct Fault {
  std::string point;
  std::atomic<int64_t> passes_left;
  int signal;
};

std::list<Fault> read_faults() {
  std::list<Fault> faults;
  for (const std::string& entry : split(get_env("SGANG_FAULTS").value_or(""), ',')) {
    const std::vector<std::string> fields = split(entry, ':');
    if (fields.size() < 3 || fields[0] != get_env("SGANG_MEMBER").value_or("0")) continue;
    faults.emplace_back(fields[1], to_number<int64_t>(fields[2]).value_or(0),
                        fields.back() == "stop" ? SIGSTOP : SIGKILL);
  }
  return faults;
}

}  // namespace

void fault_point(std::string_view point) {
  static std::list<Fault> faults = read_faults();
  for (Fault& fault : faults) {
    if (fault.point != point || --fault.passes_left != 0) continue;
    log_line("injected fault at " + fault.point);
    // At this thread, or it would run on until another had taken the signal.
    ::raise(fault.signal);
  }
}

}  // namespace sgang
