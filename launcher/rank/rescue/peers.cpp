#include "launcher/rank/rescue/peers.h"

#include <algorithm>

#include "base/error.h"
#include "comm/protocol/proof.h"

namespace sgang::rank::rescue {

Peers::Peers(int own, int count, const std::string& job_secret, Duration silence, int closing)
    : own_(own),
      count_(count),
      proof_(protocol::proof_of(job_secret, "the stores of rescued state")),
      silence_(silence),
      closing_(closing) {}

void Peers::set(std::vector<protocol::Endpoint> stores) {
  const std::scoped_lock lock(mutex_);
  if (std::cmp_equal(stores.size(), count_)) stores_ = std::move(stores);
  known_.notify_all();
}

bool Peers::are_known() const {
  const std::scoped_lock lock(mutex_);
  return !stores_.empty();
}

void Peers::await(const Connection& caller, Clock::time_point deadline) const {
  std::unique_lock lock(mutex_);
  while (!known_.wait_for(lock, 100ms, [this] { return !stores_.empty(); })) {
    if (caller.has_hung_up() || Clock::now() > deadline)
      throw Error("some ranks of the job have not come to it");
  }
}

std::optional<int> Peers::partner() const {
  const std::scoped_lock lock(mutex_);
  if (stores_.size() < 2) return std::nullopt;
  const std::string& node = stores_[own_].node;
  const auto here = static_cast<int>(std::ranges::count(stores_, node, &protocol::Endpoint::node));
  for (int step = 0; step < count_; ++step) {
    const int other = (own_ + here + step) % count_;
    if (stores_[other].node != node) return other;
  }
  return (own_ + 1) % count_;
}

bool Peers::share_node(int one, int other) const {
  const std::scoped_lock lock(mutex_);
  return stores_.at(one).node == stores_.at(other).node;
}

Connection Peers::call(int agent) const {
  std::unique_lock lock(mutex_);
  const protocol::Endpoint store = stores_.at(agent);
  lock.unlock();
  Connection connection = Connection::to(store, silence_, closing_);
  connection.send({{"proof", proof_}});
  return connection;
}

void Peers::admit(Connection& caller) const {
  caller.set_deadline(Clock::now() + silence_);
  if (!protocol::equal_in_constant_time(caller.receive(256).value("proof", ""), proof_))
    throw Error("the caller is not of this job");
  caller.set_deadline(std::nullopt);
}

}  // namespace sgang::rank::rescue
