#include "comm/ucx/executor.h"

#include <algorithm>

namespace sgang::comm::ucx {
namespace {

std::vector<int> peers_in(const std::vector<Round>& rounds) {
  std::vector<int> peers;
  for (const Round& round : rounds) {
    for (const int peer : {round.send.peer, round.receive.peer}) {
      if (peer >= 0) peers.push_back(peer);
    }
  }
  return peers;
}

}  // namespace

Executor::Executor(Links& links, const Generation& generation, int rank, const UcxOptions& options)
    : links_(links),
      generation_(generation),
      rank_(rank),
      algorithm_(options.algorithm),
      stalls_(links, generation, rank, options) {}

Executor::~Executor() {
  // A send counts as finished once UCX has copied it, which may be before it has left.
  if (!failure_ && idle()) links_.flush(5s);
}

void Executor::look_up(std::vector<int> peers) {
  try {
    links_.look_up(std::move(peers));
  } catch (const Broken& cause) {
    fail(cause);
    throw;
  }
}

std::shared_ptr<const std::vector<Round>> Executor::plan_for(const Operation& operation) {
  constexpr size_t most_plans = 64;
  const Buffer& buffer = operation.buffer;
  for (const auto& [verb, type, count, peer, rounds] : plans_) {
    if (count == buffer.count && verb == operation.verb && type == buffer.type &&
        peer == operation.peer)
      return rounds;
  }
  if (is_exchange(operation, links_.topology(), algorithm_)) {
    if (!links_.knows_all()) look_up(links_.topology().beside(rank_));
    return nullptr;
  }
  auto rounds = std::make_shared<const std::vector<Round>>(
      schedule(operation, rank_, links_.topology(), algorithm_));
  if (!links_.knows_all()) look_up(peers_in(*rounds));
  if (plans_.size() == most_plans) plans_.clear();
  plans_.push_back({operation.verb, buffer.type, buffer.count, operation.peer, std::move(rounds)});
  return plans_.back().rounds;
}

Ticket Executor::start(const Operation& given) {
  require_valid(given, links_.topology().size());
  Operation operation = given;
  if (operation.verb == Verb::barrier) operation.buffer = {};
  if (operation.buffer.memory != Memory::host) {
    throw Error("the UCX back end takes device memory only through with_staging()");
  }
  if (spare_.empty()) spare_.emplace_back(links_);
  // Planning may throw, so it is queued only afterwards.
  Running& running = spare_.front();
  running.transfers.reset(operation, plan_for(operation));
  Queue& queue = operation.pairwise() ? pairwise_ : collectives_;
  queue.splice(queue.end(), spare_, spare_.begin());
  running.ticket = Ticket{++tickets_};
  running.since.reset();
  if (!operation.pairwise()) ++started_;
  if (queue.size() == 1) advance(queue, queue.begin());
  return Ticket{tickets_};
}

bool Executor::advance(Queue& queue, Queue::iterator running) {
  Transfers& transfers = running->transfers;
  bool moved = false;
  try {
    moved = transfers.advance();
  } catch (const std::exception&) {
    // A round is half posted, and cannot be taken up again.
    end(std::current_exception(), {.rank = -1});
    return true;
  }
  if (const auto& mismatch = transfers.mismatch()) {
    disagree({.kind = Note::Kind::disagreed,
              .witness = rank_,
              .rank = mismatch->peer,
              .ours = static_cast<uint64_t>(transfers.signature()),
              .theirs = static_cast<uint64_t>(mismatch->theirs)});
    return true;
  }
  if (!transfers.finished()) return moved;
  spare_.splice(spare_.begin(), queue, running);
  return true;
}

// By an earlier one that goes the same way.
bool Executor::is_held_up(Queue::iterator pairwise) const {
  const Operation& own = pairwise->transfers.operation();
  return std::any_of(pairwise_.begin(), Queue::const_iterator(pairwise),
                     [&](const Running& earlier) {
                       const Operation& other = earlier.transfers.operation();
                       return other.peer == own.peer && other.verb == own.verb;
                     });
}

bool Executor::advance() {
  if (failure_) return false;
  bool happened = links_.progress();
  if (!collectives_.empty()) happened |= advance(collectives_, collectives_.begin());
  for (auto next = pairwise_.begin(); next != pairwise_.end() && !failure_;) {
    const auto running = next++;
    if (!is_held_up(running)) happened |= advance(pairwise_, running);
  }
  return happened;
}

bool Executor::watch() {
  try {
    return !failure_ && watch_waiting();
  } catch (const Broken& cause) {
    // The stall watch was waiting for an address.
    fail(cause);
    return true;
  }
}

// A peer is blamed only if there is nothing more to read after it was seen gone: its last message,
// or a note that it left because of another, may be just behind that news.
bool Executor::watch_waiting() {
  std::vector<Running*> waiting;
  if (!collectives_.empty()) waiting.push_back(&collectives_.front());
  for (Running& running : pairwise_) waiting.push_back(&running);
  std::optional<std::pair<int, const char*>> suspect;
  for (const Running* running : waiting) {
    for (auto [peer, error] : running->transfers.awaited()) {
      if (error == nullptr) error = links_.trouble(peer);
      if (error != nullptr && !suspect) suspect = {peer, error};
    }
  }
  if (advance()) return true;
  if (const auto note = links_.hear()) {
    hear(*note);
    return true;
  }
  if (suspect) lose(suspect->first, suspect->second + links_.route(suspect->first));
  const auto now = Clock::now();
  for (Running* running : waiting) check_time(*running, now);
  return failure_ != nullptr;
}

void Executor::check_time(Running& running, Clock::time_point now) {
  if (!running.since) running.since = now;
  const Operation& operation = running.transfers.operation();
  const auto waited = now - *running.since;
  if (!operation.pairwise()) {
    stalls_.tick(started_ - collectives_.size() + 1, running.transfers.signature(), waited);
  }
  if (waited <= operation.timeout) return;
  // The peer may itself be waiting for another, so it is named but not declared lost.
  const auto peers = running.transfers.awaited();
  fail(Broken(std::nullopt,
              fmt::format("timed out after {:g} s waiting for {}", to_seconds(operation.timeout),
                          name(peers.empty() ? operation.peer : peers[0].first))));
}

void Executor::hear(const Note& note) {
  if (note.kind == Note::Kind::disagreed) {
    disagree(note);
  } else if (note.kind != Note::Kind::lost) {
    stalls_.hear(note, started_);
  } else if (note.rank >= 0) {
    lose(note.rank, "reported by " + name(note.sender));
  } else {
    fail(Broken(std::nullopt, name(note.sender) + " has left the generation"));
  }
}

bool Executor::finished(Ticket ticket) const {
  require_issued(ticket, tickets_);
  const auto has = [&](const Queue& queue) {
    return std::ranges::find(queue, ticket, &Running::ticket) != queue.end();
  };
  return !has(collectives_) && !has(pairwise_);
}

void Executor::lose(int peer, const std::string& how) {
  fail(Broken(generation_.members.at(peer).id, fmt::format("lost {} ({})", name(peer), how)));
}

void Executor::disagree(const Note& note) {
  end(std::make_exception_ptr(Disagreement("the ranks disagree: {} started {}, and {} {}",
                                           name(note.witness), describe(Signature{note.ours}),
                                           name(note.rank), describe(Signature{note.theirs}))),
      note);
}

void Executor::fail(const Broken& cause) {
  const auto& members = generation_.members;
  const auto lost = std::ranges::find(members, cause.lost(), &Member::id);
  end(std::make_exception_ptr(cause),
      {.rank = lost == members.end() ? -1 : static_cast<int>(lost - members.begin())});
}

// Only a dead rank's neighbours see it die. Each rank that fails passes the news on, round the ring
// and to whoever it may have talked to, so that all name the same rank and none waits for its
// deadline.
void Executor::end(std::exception_ptr failure, const Note& note) {
  if (failure_) return;
  failure_ = std::move(failure);
  const int size = links_.topology().size();
  std::vector<int> peers;
  for (int peer = 0; peer < size; ++peer) {
    const bool neighbour = (peer + 1) % size == rank_ || (rank_ + 1) % size == peer;
    const bool lost = note.kind == Note::Kind::lost && peer == note.rank;
    // An address is not waited for now. Where one can be lacking, a supervisor tells everyone.
    if (peer != rank_ && !lost && links_.knows(peer) &&
        (neighbour || links_.place(peer) >= 0 || links_.worker().connected(peer))) {
      peers.push_back(peer);
    }
  }
  links_.take_leave(peers, note, 100ms);
}

}  // namespace sgang::comm::ucx
