#include "launcher/supervisor/core/slots.h"

#include <fmt/core.h>

#include <utility>

namespace sgang::supervisor {

void Slot::clear_program() {
  member = 0;
  pid.reset();
  state = store::State::Pending;
  transport.reset();
  declared = Recovery::restart;
  joined = has_state = dismissed = awaits_start = false;
  store_port = 0;
  fatal.clear();
}

Slots::Slots(const spec::JobSpec& job) : slots_(job.ranks()), keys_(slots_.size()) {
  const int first_server = job.ranks() - job.servers();
  int rank = 0;
  for (const spec::Role& role : job.roles) {
    for (int index = 0; index < role.tasks(); ++index, ++rank) {
      Slot& slot = slots_[rank];
      slot.rank = rank;
      slot.role = &role;
      slot.index = index;
      slot.name = fmt::format("{}-{}", role.name, index);
      slot.server = rank >= first_server;
      slot.decides = spec::decides_success(job, role, index);
      has_deciders_ |= slot.decides;
      insert(slot);
    }
  }
}

void Slots::count(const Slot& slot, int sign) {
  const auto add = [sign](int& counter, bool condition) { counter += condition ? sign : 0; };
  const bool worker = slot.live() && !slot.server;
  add(counts_.live, slot.live());
  add(counts_.launching, slot.phase == Phase::launching);
  add(counts_.running, slot.phase == Phase::running);
  add(counts_.without_pid, slot.live() && !slot.pid);
  add(counts_.workers, worker);
  add(counts_.staying, worker && !slot.retiring);
  add(counts_.in_joining_jobs, slot.live() && slot.in_joining_job());
  add(counts_.keeping, slot.live() && slot.store_port != 0);
  add(counts_.undecided, slot.decides && slot.live());
}

void Slots::remove(const Slot& slot) { count(slot, -1); }

void Slots::insert(const Slot& slot) {
  count(slot, 1);
  ++version_;
  Keys& keys = keys_[slot.rank];
  if (!std::exchange(keys.changed, true)) changed_.push_back(slot.rank);

  if (keys.agent != slot.agent) {
    by_agent_.erase(std::exchange(keys.agent, slot.agent));
    if (slot.agent != 0) by_agent_[slot.agent] = slot.rank;
  }
  const auto task = slot.live() ? std::optional(std::pair(slot.launch, slot.task)) : std::nullopt;
  if (keys.task != task) {
    if (keys.task) by_task_.erase(*keys.task);
    if (task) by_task_[*task] = slot.rank;
    keys.task = task;
  }
  if (keys.home != slot.home) {
    by_home_.erase({std::exchange(keys.home, slot.home), slot.rank});
    by_home_.emplace(slot.home, slot.rank);
  }
  if (const bool vacant = slot.phase == Phase::vacant; keys.vacant != vacant) {
    keys.vacant = vacant;
    if (vacant) {
      vacant_.insert(slot.rank);
    } else {
      vacant_.erase(slot.rank);
    }
  }
}

const Slot* Slots::of_agent(AgentId agent) const {
  const auto found = by_agent_.find(agent);
  return found != by_agent_.end() ? &slots_[found->second] : nullptr;
}

const Slot* Slots::of_task(uint64_t launch, uint64_t task) const {
  const auto found = by_task_.find({launch, task});
  return found != by_task_.end() ? &slots_[found->second] : nullptr;
}

std::vector<int> Slots::of_launch(uint64_t launch) const {
  std::vector<int> ranks;
  for (auto at = by_task_.lower_bound({launch, 0});
       at != by_task_.end() && at->first.first == launch; ++at) {
    ranks.push_back(at->second);
  }
  return ranks;
}

std::vector<int> Slots::at_home_on(const std::string& node) const {
  std::vector<int> ranks;
  for (auto at = by_home_.lower_bound({node, 0}); at != by_home_.end() && at->first == node; ++at)
    ranks.push_back(at->second);
  return ranks;
}

std::vector<SlotState> Slots::take_changes() {
  std::vector<SlotState> changes;
  changes.reserve(changed_.size());
  for (const int rank : changed_) {
    keys_[rank].changed = false;
    changes.push_back(static_cast<const SlotState&>(slots_[rank]));
  }
  changed_.clear();
  return changes;
}

}  // namespace sgang::supervisor
