#include "engine/step/state_summary.h"

#include <algorithm>

#include "base/text.h"

namespace sgang::engine {

void share_requests(const std::vector<StateSummary>& all, StateSummary& own) {
  own.owes_checkpoint = std::ranges::any_of(all, &StateSummary::owes_checkpoint);
  own.stop = std::ranges::any_of(all, &StateSummary::stop);
  own.since_save = std::ranges::max(all, {}, &StateSummary::since_save).since_save;
}

void catch_up(int rank, const std::vector<StateSummary>& all, StateSummary& own,
              const std::function<void(int peer)>& send_to,
              const std::function<void(int peer)>& receive_from) {
  const StateSummary ahead = *std::ranges::max_element(all, {}, &StateSummary::reach);
  std::vector<int> order;
  std::vector<int> behind;
  for (int peer = 0; peer < std::ssize(all); ++peer) {
    (all[peer].reach() == ahead.reach() ? order : behind).push_back(peer);
  }
  order.insert(order.end(), behind.begin(), behind.end());

  for (size_t have = order.size() - behind.size(); have < order.size(); have *= 2) {
    for (size_t i = 0; i < have && have + i < order.size(); ++i) {
      if (order[i] == rank) send_to(order[have + i]);
      if (order[have + i] != rank) continue;
      receive_from(order[i]);
      if (own.whole) {
        log_line(
            fmt::format("caught up from step {} to {}", own.progress.step, ahead.progress.step));
      }
      own.progress = ahead.progress;
      own.incarnation = ahead.incarnation;
      own.bad_loss = std::ranges::any_of(all, [&](const StateSummary& other) {
        return other.reach() == ahead.reach() && other.bad_loss;
      });
      own.whole = true;
    }
  }
  own.saved_step = ahead.saved_step;
}

}  // namespace sgang::engine
