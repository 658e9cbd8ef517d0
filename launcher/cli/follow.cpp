#include "launcher/cli/follow.h"

#include <algorithm>
#include <thread>

#include "base/clock.h"
#include "launcher/store/logs.h"
#include "launcher/store/queue.h"

namespace sgang::cli {
namespace {

void print_new(store::LogReader& reader) {
  reader.read([](const std::string& source, std::string_view text) {
    fmt::print("[{}] {}\n", source, text);
  });
  std::fflush(stdout);
}

}  // namespace

store::Status watch(const store::Record& record,
                    const std::function<bool(const store::Status&)>& enough) {
  const Duration query_interval = store::site().policy.poll;
  const auto started = Clock::now();
  std::optional<Clock::time_point> asked;
  for (;;) {
    const auto now = Clock::now();
    store::Status status = record.status();
    // A job that is merely waiting its turn is not asked about straight away.
    const bool due = asked
                         ? now - *asked >= query_interval
                         : status.state != store::State::Pending || now - started >= query_interval;
    if (due && !at_rest(status) && !record.supervised(status)) {
      asked = now;
      status = store::observe(record);
    }
    if (enough(status) || at_rest(status)) return status;
    std::this_thread::sleep_for(std::clamp<Clock::duration>((now - started) / 50, 20ms, 1s));
  }
}

store::Status follow(const store::Record& record) {
  store::LogReader reader(record);
  return watch(record, [&](const store::Status&) {
    print_new(reader);
    return false;
  });
}

void print_log(const store::Record& record) {
  store::LogReader reader(record);
  print_new(reader);
}

}  // namespace sgang::cli
