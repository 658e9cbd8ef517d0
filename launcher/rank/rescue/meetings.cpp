#include "launcher/rank/rescue/meetings.h"

#include "base/clock.h"
#include "base/error.h"

namespace sgang::rank::rescue {

Meetings::Result Meetings::meet(const Label& who, int agent, const std::string& topic,
                                const std::vector<int64_t>& values,
                                const std::function<Wait()>& wait) {
  std::unique_lock lock(mutex_);
  const Loop loop{who.attempt, who.loop};
  std::erase_if(open_, [&](const auto& each) { return each.first.first.first < who.attempt; });
  std::shared_ptr<Meeting>& entry = open_[{loop, topic}];
  if (!entry) entry = std::make_shared<Meeting>(Meeting{.result = {values, values}});
  const std::shared_ptr<Meeting> meeting = entry;

  auto& [least, most] = meeting->result;
  const bool fits = meeting->ranks.insert(who.rank).second && least.size() == values.size();
  meeting->agents.insert(agent);
  for (size_t i = 0; fits && i < values.size(); ++i) {
    least[i] = std::min(least[i], values[i]);
    most[i] = std::max(most[i], values[i]);
  }
  const bool all_came = std::cmp_equal(meeting->ranks.size(), who.ranks);
  if (!fits || (all_came && std::cmp_less(meeting->agents.size(), agents_))) {
    broken_.try_emplace(loop, "the job's ranks are not one group of torch.distributed");
    changed_.notify_all();
  } else if (all_came && !broken_.contains(loop)) {
    meeting->complete = true;
    open_.erase({loop, topic});
    changed_.notify_all();
  }
  while (!changed_.wait_for(lock, 100ms,
                            [&] { return meeting->complete || broken_.contains(loop); })) {
    const Wait verdict = wait();
    if (verdict == Wait::abandoned) throw Error("the rank has gone");
    // One that comes later must not count on this one.
    if (verdict == Wait::too_long) broken_.try_emplace(loop, "some ranks have not come to it");
  }
  if (!meeting->complete) throw Error("{}", broken_.at(loop));
  return meeting->result;
}

void Meetings::quit(const Label& who) {
  const std::scoped_lock lock(mutex_);
  broken_.try_emplace({who.attempt, who.loop}, fmt::format("rank {} has left it", who.rank));
  changed_.notify_all();
}

}  // namespace sgang::rank::rescue
