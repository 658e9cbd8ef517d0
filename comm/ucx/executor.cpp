#include "comm/ucx/executor.h"

#include <algorithm>

#include "base/fault.h"

namespace sgang::comm::ucx {
namespace {

// A tag is a sequence number above the sender's rank. Collectives count from 1; sends and receives
// all use 0, and are matched in order.
constexpr int rank_bits = 24;
constexpr ucp_tag_t notice_tag = ~ucp_tag_t{0};

ucp_tag_t make_tag(uint64_t sequence, int sender) {
  return sequence << rank_bits | static_cast<uint64_t>(sender);
}

}  // namespace

Executor::Executor(Worker& worker, const Generation& generation, int rank)
    : worker_(worker),
      generation_(generation),
      rank_(rank),
      notice_(worker.receive(notice_tag, notice_in_.data(), sizeof notice_in_)) {}

Executor::~Executor() {
  for (Running& running : running_) worker_.keep(std::move(running.scratch));
  // A send counts as finished once UCX has copied it, which may be before it has left.
  if (!failure_ && idle()) linger(worker_.flush(), Clock::now() + 5s);
}

Ticket Executor::start(const Operation& operation) {
  const int size = static_cast<int>(generation_.members.size());
  const bool pairwise = operation.verb == Verb::send || operation.verb == Verb::receive;
  if (operation.buffer.memory != Memory::host) throw Error("the UCX back end takes host memory");
  if (operation.peer < 0 || operation.peer >= size) {
    throw Error("there is no rank {} among {}", operation.peer, size);
  }

  Running& running = running_.emplace_back();
  const Ticket ticket{++tickets_};
  running.ticket = ticket;
  running.operation = operation;
  if (operation.verb == Verb::barrier) running.operation.buffer = {&running.token, 1};
  running.sequence = pairwise ? 0 : ++collectives_;
  running.deadline = Clock::now() + operation.timeout;
  running.rounds = schedule(running.operation, rank_, size);
  if (running.rounds.empty()) {
    running_.pop_back();
    return ticket;
  }
  if (!spare_scratch_.empty()) {
    running.scratch = std::move(spare_scratch_.back());
    spare_scratch_.pop_back();
  }
  post(running);
  return ticket;
}

void Executor::post(Running& running) {
  const Round& round = running.rounds[running.round];
  const size_t width = size_of(running.operation.buffer.type);
  auto* const data = static_cast<char*>(running.operation.buffer.data);
  fault_point(round.reduce            ? "round.reducing"
              : running.sequence == 0 ? "round.pairwise"
                                      : "round.gathering");
  running.receive = {};
  running.send = {};
  if (const Transfer& in = round.receive; in.count > 0) {
    void* into = data + in.first * width;
    if (round.reduce) {
      running.scratch.reserve(divide_up(in.count * width, sizeof(float)));
      into = running.scratch.data();
    }
    worker_.connect(in.peer);
    running.receive = worker_.receive(make_tag(running.sequence, in.peer), into, in.count * width);
  }
  if (const Transfer& out = round.send; out.count > 0) {
    running.send = worker_.send(out.peer, make_tag(running.sequence, rank_),
                                data + out.first * width, out.count * width);
  }
  fault_point("round.posted");
}

bool Executor::advance() {
  if (failure_) return false;
  bool happened = worker_.progress();
  if (notice_.status() == UCS_OK) {
    const auto [lost, witness] = notice_in_;
    const std::string& name = generation_.members.at(witness).name;
    if (lost >= 0) {
      lose(lost, "reported by " + name);
    } else {
      fail(Broken(std::nullopt, name + " has left the generation"));
    }
    return true;
  }
  const bool quiet = !happened;
  for (auto it = running_.begin(); it != running_.end() && !failure_;) {
    happened |= advance(*it, quiet);
    if (it->round < it->rounds.size()) {
      ++it;
      continue;
    }
    if (it->scratch.size() > 0) spare_scratch_.push_back(std::move(it->scratch));
    it = running_.erase(it);
  }
  return happened;
}

bool Executor::advance(Running& running, bool quiet) {
  const Round& round = running.rounds[running.round];
  const bool received = transferred(running.receive, round.receive.peer, quiet);
  const bool sent = transferred(running.send, round.send.peer, quiet);
  if (!received || !sent) {
    if (quiet && Clock::now() > running.deadline) {
      // The peer may itself be waiting for another, so it is named but not declared lost.
      const int peer = received ? round.send.peer : round.receive.peer;
      fail(Broken(std::nullopt, fmt::format("timed out after {:g} s waiting for {}",
                                            to_seconds(running.operation.timeout),
                                            generation_.members[peer].name)));
    }
    return false;
  }
  if (round.reduce) {
    const Buffer& buffer = running.operation.buffer;
    reduce(static_cast<char*>(buffer.data) + round.receive.first * size_of(buffer.type),
           running.scratch.data(), round.receive.count, buffer.type, running.operation.reduction);
  }
  if (++running.round < running.rounds.size()) post(running);
  return true;
}

// A peer is blamed only when the worker is quiet: its last message, or a notice that it left
// because of another, may be just behind the news that its connection closed.
bool Executor::transferred(const Request& request, int peer, bool quiet) {
  ucs_status_t status = request.status();
  if (status == UCS_OK) return true;
  if (status == UCS_ERR_MESSAGE_TRUNCATED) {
    throw Error("{} started a different operation, or one of another size",
                generation_.members[peer].name);
  }
  if (status == UCS_INPROGRESS) status = worker_.health(peer);
  if (status != UCS_OK && quiet) lose(peer, ucs_status_string(status));
  return false;
}

bool Executor::finished(Ticket ticket) const {
  return std::ranges::find(running_, ticket, &Running::ticket) == running_.end();
}

void Executor::lose(int peer, const std::string& how) {
  const Member& member = generation_.members.at(peer);
  fail(Broken(member.id, fmt::format("lost {} ({})", member.name, how)));
}

// Only a dead rank's neighbours see it die. Each rank that fails passes the news on, round the ring
// and to whoever it has talked to, so that all name the same rank and none waits for its deadline.
void Executor::fail(const Broken& cause) {
  if (failure_) return;
  failure_ = cause;
  const int size = static_cast<int>(generation_.members.size());
  int lost = -1;
  for (int peer = 0; peer < size; ++peer) {
    if (generation_.members[peer].id == cause.lost()) lost = peer;
  }
  notice_out_ = {lost, rank_};
  std::vector<Request> notices;
  for (int peer = 0; peer < size; ++peer) {
    const bool neighbour = (peer + 1) % size == rank_ || (rank_ + 1) % size == peer;
    if (peer != rank_ && peer != lost && (neighbour || worker_.connected(peer))) {
      notices.push_back(worker_.send(peer, notice_tag, notice_out_.data(), sizeof notice_out_));
    }
  }
  const auto deadline = Clock::now() + 100ms;
  for (const Request& notice : notices) linger(notice, deadline);
}

void Executor::linger(const Request& request, Clock::time_point deadline) {
  while (request.status() == UCS_INPROGRESS && Clock::now() < deadline) {
    if (!worker_.progress()) worker_.sleep(1ms);
  }
}

}  // namespace sgang::comm::ucx
