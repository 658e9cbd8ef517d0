#include "launcher/rank/launch/arrivals.h"

#include <fcntl.h>

#include <algorithm>
#include <thread>

#include "base/clock.h"
#include "base/error.h"
#include "base/text.h"

namespace sgang::rank {

bool all_tasks_arrive(const LauncherStart& start) {
  constexpr Duration patience = 20s;
  const LaunchContext& context = start.context;
  const fs::path directory =
      fs::path(context.scratch) /
      fmt::format("launch-{}-{}-{:x}", context.step, context.place.restarts,
                  std::hash<std::string>{}(join(start.launcher.target, "\n")));
  make_directories(directory / "tasks");
  const fs::path mark = directory / "tasks" / std::to_string(context.place.rank);
  const fs::path answer = directory / "answer";
  const auto is_answered = [&] { return fs::is_symlink(answer); };
  const bool late = is_answered() && !fs::exists(mark);
  open_file(mark, O_WRONLY | O_CREAT);

  const Clock::time_point deadline = Clock::now() + patience;
  for (; !is_answered(); std::this_thread::sleep_for(10ms)) {
    const bool all =
        std::cmp_greater_equal(list_directory(directory / "tasks").size(), context.sharers());
    // The first to make the link decides.
    std::error_code decided;
    if (all || Clock::now() > deadline) fs::create_symlink(all ? "all" : "some", answer, decided);
  }
  if (fs::read_symlink(answer) == "all") return true;
  if (!late && list_directory(directory / "tasks").size() == 1) return false;
  throw InputError(
      "{} has started in some of the node's {} ranks, and not in the others; set launch: {}",
      start.launcher.name, context.sharers(), start.launcher.runs_per_node() ? "per-node" : "once");
}

}  // namespace sgang::rank
