#include "launcher/cli/follow.h"

#include <algorithm>
#include <thread>

#include "base/clock.h"
#include "launcher/cli/progress.h"
#include "launcher/cli/site_files.h"
#include "launcher/cli/table.h"
#include "launcher/queue/observer.h"
#include "launcher/queue/state/inference.h"
#include "launcher/store/logs.h"

namespace sgang::cli {

store::Status watch(const store::Record& record,
                    const std::function<bool(const store::Status&)>& enough) {
  queue::Observer observer(site().policy.poll);
  const auto started = Clock::now();
  for (;;) {
    const auto waited = Clock::now() - started;
    store::Status status = record.status();
    // Most jobs start at once, and are never asked about.
    if (status.state != store::State::Pending || waited >= 3s) {
      status = observer.observe({record}).front().status;
    }
    if (enough(status) || queue::at_rest(status)) return status;
    std::this_thread::sleep_for(std::clamp<Clock::duration>(waited / 50, 20ms, 1s));
  }
}

store::Status follow(const store::Record& record) {
  store::LogReader reader(record);
  ProgressLine progress;
  std::string told;
  return watch(record, [&](const store::Status& status) {
    reader.read([&](const store::LogLine& line) {
      progress.hide();
      fmt::print("[{}] {}\n", line.source, log_text(line.text));
    });
    const std::string wait = status.slurm.error.empty() ? describe_wait(status) : status.reason;
    const std::string& topic = status.slurm.error.empty() ? status.slurm.waits_for : wait;
    if (!wait.empty() && std::exchange(told, topic) != topic) {
      progress.hide();
      fmt::print("[sgang] waiting: {}\n", wait);
    }
    std::fflush(stdout);
    progress.show(record, status);
    return false;
  });
}

}  // namespace sgang::cli
