#include "launcher/rank/launch/lookout.h"

#include <algorithm>

#include "base/text.h"
#include "launcher/command/launchers.h"
#include "launcher/rank/process_tree.h"

namespace sgang::rank {
namespace {

bool doubles_ranks(const spec::Launcher& launcher, const LaunchContext& context) {
  if (!launcher.runs_per_node()) return launcher.ranks != 1 && context.place.rank != 0;
  const bool several = launcher.per_node > 1 || launcher.ranks > 1 ||
                       launcher.counts != spec::Launcher::Counts::nothing;
  return several && context.place.local_rank != 0 && launcher.nodes != context.place.size;
}

}  // namespace

Lookout::Lookout(const process::Environment& environment, Clock::time_point now)
    : context_(load_context(environment)), next_(now + interval_) {
  if (context_ && (context_->alone || context_->once || context_->place.rank == 0))
    context_.reset();
}

std::optional<std::string> Lookout::check(Clock::time_point now) {
  if (!context_ || now < next_) return std::nullopt;
  interval_ = std::min<Duration>(interval_ * 3 / 2, 30s);
  next_ = now + interval_;
  const ProcessTree tree;
  for (const ProcessInfo& process : tree.below(::getpid())) {
    // One that has no workers yet may be on its way to sgang, which takes the context from it.
    if (tree.children_of(process.pid).empty() && !process.name.starts_with("mpi")) continue;
    std::vector<std::string> words = split(text_of(process, "cmdline"), '\0');
    words.pop_back();
    const process::Environment environment = plan::with_changes({}, text_of(process, "environ"));
    const auto launcher = spec::find_launcher(words, {environment, {}, true});
    if (launcher && !launcher->only_prints() && environment.contains(context_variable) &&
        doubles_ranks(*launcher, *context_)) {
      std::string reason = fmt::format(
          "{} is starting its ranks again in each of sgang's {}; set launch: {}", launcher->name,
          context_->place.size, launcher->runs_per_node() ? "per-node" : "once");
      context_.reset();
      return reason;
    }
  }
  return std::nullopt;
}

}  // namespace sgang::rank
