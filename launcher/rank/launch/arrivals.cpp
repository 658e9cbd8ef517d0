#include "launcher/rank/launch/arrivals.h"

#include <algorithm>
#include <thread>

#include "base/clock.h"
#include "base/error.h"
#include "base/text.h"

namespace sgang::rank {

Arrivals await_other_tasks(const LauncherStart& start) {
  constexpr Duration patience = 20s;
  const LaunchContext& context = start.context;
  const spec::Launcher& launcher = start.launcher;
  const std::hash<std::string> digest;
  const std::string own = std::to_string(context.place.rank);
  const auto refuse = [&](std::string_view cause) {
    return InputError("{} {}; set launch: {}", launcher.name, cause,
                      launcher.runs_per_node() ? "per-node" : "once");
  };

  // A directory for each launch of the program, with a link for each task that has come.
  fs::path directory;
  int earlier = -1;
  do {
    directory = fs::path(context.scratch) /
                fmt::format("launch-{}-{}-{:x}-{}", context.step, context.place.restarts,
                            digest(launcher.target.empty() ? "" : launcher.target[0]), ++earlier);
  } while (fs::is_symlink(directory / "tasks" / own));
  const fs::path tasks = directory / "tasks";
  const fs::path answer = directory / "answer";
  const fs::path arguments = std::to_string(digest(join(launcher.target, "\n")));
  make_directories(tasks);
  fs::create_symlink(arguments, tasks / own);

  const Clock::time_point deadline = Clock::now() + patience;
  for (; !fs::is_symlink(answer); std::this_thread::sleep_for(10ms)) {
    const bool all = std::cmp_greater_equal(list_directory(tasks).size(), context.sharers());
    // The first to make the link decides.
    std::error_code decided;
    if (all || Clock::now() > deadline) fs::create_symlink(all ? "all" : "some", answer, decided);
  }
  const std::vector<std::string> come = list_directory(tasks);
  if (fs::read_symlink(answer) != "all") {
    if (come.size() == 1) return Arrivals::only_this;
    throw refuse("has started in some of the node's ranks, and not in the others");
  }
  const auto is_alike = [&](const std::string& task) {
    return fs::read_symlink(tasks / task) == arguments;
  };
  if (!std::ranges::all_of(come, is_alike)) return Arrivals::different;
  if (earlier > 0 && context.place.nodes > 1)
    throw refuse("starts again while other nodes may still be in the last launch");
  return Arrivals::alike;
}

}  // namespace sgang::rank
