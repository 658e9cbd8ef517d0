#include "launcher/supervisor/core/sizing.h"

#include "base/text.h"

namespace sgang::supervisor {

int Sizing::wanted_workers() const {
  const spec::JobSpec& job = context_.job;
  const int asked = context_.request.replicas;
  return (asked == 0 ? job.ranks() : std::clamp(asked, job.least_ranks(), job.ranks())) -
         job.servers();
}

bool Sizing::has_home(const Slot& slot) const {
  const JobState& state = context_.state;
  return !slot.home.empty() && !state.lost_nodes.contains(slot.home) &&
         (state.kept_nodes.empty() || state.kept_nodes.contains(slot.home));
}

const Slot* Sizing::slot_for_joiner() const {
  const Slots& slots = agents_.slots;
  if (slots.vacant().empty() || slots.counts().workers >= wanted_workers()) return nullptr;
  const Slot& lowest = slots[*slots.vacant().begin()];
  return lowest.server ? nullptr : &lowest;
}

std::optional<Ending> Sizing::resize() {
  const spec::JobSpec& job = context_.job;
  const Slots::Counts& counts = agents_.slots.counts();
  const int least = job.least_ranks() - job.servers();
  const int wanted = wanted_workers();

  if (counts.staying > wanted) shrink();
  if (looked_at_ != std::pair(agents_.slots.version(), wanted)) {
    if (auto ending = fill_vacancies()) return ending;
    looked_at_ = {agents_.slots.version(), wanted};
  }
  if (counts.workers < least) {
    const std::set<std::string>& lost = context_.state.lost_nodes;
    return Ending{
        Ending::Kind::lost_nodes,
        fmt::format("{} left{}{}, and the job needs {}", counted(counts.workers, "replica"),
                    lost.empty() ? "" : " without ", join({lost.begin(), lost.end()}, ","), least)};
  }
  if (context_.state.give_back && counts.staying == counts.workers && agents_.leaving.empty())
    give_back_nodes();

  const int allowed = job.policy.joining_jobs.value_or(INT32_MAX) - counts.in_joining_jobs;
  joining_jobs_.seek(std::clamp(allowed, 0, std::max(wanted - counts.staying, 0)),
                     [this] { return full_or_lost_nodes(); });
  return std::nullopt;
}

std::optional<Ending> Sizing::fill_vacancies() {
  const Slots& slots = agents_.slots;
  const std::vector<int> vacant(slots.vacant().begin(), slots.vacant().end());
  for (const int rank : vacant) {
    const Slot& slot = slots[rank];
    // No joining job brings a server, so each needs its own node.
    if (slot.server && !has_home(slot))
      return Ending{Ending::Kind::lost_nodes, slot.name + " has lost its node"};
    // If the job is full without rank 0, another rank makes room for it.
    const bool wanted = rank == 0 || slots.counts().staying < wanted_workers();
    if (slot.server || (wanted && has_home(slot))) agents_.launch_at_home(slot);
  }
  return std::nullopt;
}

// Joining jobs go first, since that frees whole jobs. Rank 0 always stays.
void Sizing::shrink() {
  const Slots& slots = agents_.slots;
  const int wanted = wanted_workers();
  context_.note(fmt::format("shrinking to {}", counted(wanted, "replica")));
  for (const bool only_joining_jobs : {true, false}) {
    for (int rank = slots.size() - 1; rank > 0 && slots.counts().staying > wanted; --rank) {
      const Slot& slot = slots[rank];
      if (slot.live() && !slot.server && !slot.retiring &&
          (slot.in_joining_job() || !only_joining_jobs)) {
        retire(slot);
      }
    }
  }
}

void Sizing::retire(const Slot& slot) {
  agents_.slots.edit(slot)->retiring = true;
  if (!slot.in_joining_job()) context_.state.give_back = true;
  if (slot.joined) {
    agents_.roster.retire(slot.member);
  } else {
    agents_.release(slot, Phase::vacant);
  }
}

void Sizing::give_back_nodes() {
  JobState& state = context_.state;
  state.give_back = false;
  // scontrol refuses to resize one.
  if (context_.job.heterogeneous()) return;
  std::set<std::string> used;
  for (const Slot& slot : agents_.slots) {
    if (slot.live() && !slot.in_joining_job()) used.insert(slot.home);
  }
  if (!context_.allocation.batch_host.empty()) used.insert(context_.allocation.batch_host);
  const size_t held =
      state.kept_nodes.empty() ? context_.allocation.nodes : state.kept_nodes.size();
  if (used.empty() || used.size() >= held) return;
  state.kept_nodes = used;
  std::vector<std::string> nodes(used.begin(), used.end());
  context_.note("giving back every node but " + join(nodes, ","));
  context_.act(action::KeepNodes{std::move(nodes)});
}

// Slurm would start a job on a dead node for as long as it has not noticed.
std::vector<std::string> Sizing::full_or_lost_nodes() const {
  std::set<std::string> nodes = context_.state.lost_nodes;
  std::map<std::string, int> replicas;
  for (const Slot& slot : agents_.slots) {
    if (slot.live() && !slot.server && !slot.node().empty() &&
        ++replicas[slot.node()] == context_.job.roles.front().per_node) {
      nodes.insert(slot.node());
    }
  }
  return {nodes.begin(), nodes.end()};
}

}  // namespace sgang::supervisor
