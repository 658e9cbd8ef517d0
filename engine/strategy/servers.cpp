#include "engine/strategy/servers.h"

#include <algorithm>

namespace sgang::engine {

using comm::Verb;

bool ParameterServers::arrange() {
  servers_.clear();
  workers_.clear();
  std::pair<size_t, size_t> position;
  const std::vector<comm::Member>& members = communicator().generation().members;
  for (int rank = 0; rank < communicator().size(); ++rank)
    (is_server(members[rank].name) ? servers_ : workers_).push_back(rank);
  // When a worker is lost, a server may take its rank. That must not change the servers' shares.
  std::ranges::sort(servers_, {}, [&](int rank) { return members[rank].id; });
  if (const auto own = std::ranges::find(servers_, communicator().rank()); own != servers_.end()) {
    position = {own - servers_.begin(), servers_.size()};
  }
  if (std::exchange(position_, position) == position) return true;
  portion().assign({share_of(layout().size(), position.second, position.first)});
  sum_.resize(portion().size());
  return false;
}

std::vector<Share> ParameterServers::plan(size_t samples) {
  std::vector<Share> passes = cut_into_passes({0, samples}, config().micro_batch);
  gradients_.begin(passes.size());
  return passes;
}

std::vector<Share> ParameterServers::begin_evaluation(size_t samples, size_t most) {
  const auto own = std::ranges::find(workers_, communicator().rank());
  if (own == workers_.end()) return {};
  return cut_into_passes(share_of(samples, workers_.size(), own - workers_.begin()), most);
}

const float* ParameterServers::weights_of(size_t unit) {
  return weights_.data() + layout().unit_place(unit).first;
}

void ParameterServers::with_each_server(Verb verb, float* whole) {
  std::vector<comm::Ticket> tickets;
  for (size_t i = 0; i < servers_.size(); ++i) {
    const auto [first, count] = share_of(layout().size(), servers_.size(), i);
    tickets.push_back(communicator().start(
        {.verb = verb, .buffer = buffer(whole + first, count), .peer = servers_[i]}));
  }
  for (const comm::Ticket ticket : tickets) communicator().wait(ticket);
}

void ParameterServers::pull() {
  with_each_server(Verb::receive, weights_.reserve(layout().size()));
}
void ParameterServers::push() { with_each_server(Verb::send, gradients_.sum()); }

void ParameterServers::send_weights(int worker) {
  const std::span weights(portion().weights(0), portion().size());
  communicator().run({.verb = Verb::send, .buffer = comm::Buffer::of(weights), .peer = worker});
}

void ParameterServers::take_term(int worker, size_t term, size_t terms) {
  const size_t count = portion().size();
  const std::span values(term == 0 ? sum_.sum() : term_.reserve(count), count);
  communicator().run({.verb = Verb::receive, .buffer = comm::Buffer::of(values), .peer = worker});
  if (term > 0) sum_.add(term, terms, {0, count}, values.data());
}

void ParameterServers::meet() { combine({}, comm::Reduction::sum); }

// Through the first server, since the workers take no part.
void ParameterServers::combine(std::span<int64_t> values, comm::Reduction reduction) {
  const auto run = [&](Verb verb, std::span<int64_t> what, int peer) {
    communicator().run({.verb = verb, .buffer = comm::Buffer::of(what), .peer = peer});
  };
  if (position_.first != 0) {
    run(Verb::send, values, servers_[0]);
    return run(Verb::receive, values, servers_[0]);
  }
  const std::span others = std::span(servers_).subspan(1);
  for (const int server : others) {
    run(Verb::receive, std::span(heard_).first(values.size()), server);
    comm::reduce(values.data(), heard_.data(), values.size(), comm::DataType::int64, reduction);
  }
  for (const int server : others) run(Verb::send, values, server);
}

}  // namespace sgang::engine
