#include "comm/core/named.h"

#include <sched.h>

#include <algorithm>

#include "base/text.h"

namespace sgang::comm {
namespace {

// The background thread leaves a request alone for this long, in case more follow that can travel
// with it, or its caller comes to wait.
constexpr Duration batching_time = 2ms;
// While rank 0 waits for one operation after another, it hears the others' requests anyway.
constexpr int quiet_periods_before_listening = 16;
// Bounds how late a lost rank is noticed.
constexpr Duration longest_nap = 20ms;

}  // namespace

NamedCommunicator::NamedCommunicator(std::unique_ptr<Communicator> communicator,
                                     NamedOptions options)
    : Relay(std::move(communicator)),
      options_(std::move(options)),
      runner_(inner(), options_.device) {}

NamedCommunicator::~NamedCommunicator() {
  const Broken cause(std::nullopt, generation().members[rank()].name + " has left the generation");
  if (unfinished_ > 0) interrupt(cause);
  {
    const Lock lock(mutex_);
    closing_ = turn_wanted_ = true;
    background_needed_.notify_one();
    if (channel_) channel_->wake();
  }
  if (background_.joinable()) background_.join();
  if (unfinished_ > 0) fail(cause, std::make_exception_ptr(cause));
  close();
}

void NamedCommunicator::finish_named() {
  if (unfinished_ == 0) return;
  Lock lock(mutex_);
  drive_until(lock, Clock::time_point::max(), [this] { return unfinished_ == 0; });
}

Ticket NamedCommunicator::start(const Operation& operation) {
  finish_named();
  return inner().start(operation);
}

void NamedCommunicator::wait(Ticket ticket) {
  finish_named();
  inner().wait(ticket);
}

size_t NamedCommunicator::wait_any(std::span<const Ticket> tickets) {
  finish_named();
  return inner().wait_any(tickets);
}

void NamedCommunicator::poll() {
  if (unfinished_ == 0) inner().poll();
}

std::string NamedCommunicator::transport(int peer) {
  finish_named();
  return inner().transport(peer);
}

void NamedCommunicator::interrupt(const Broken& cause) {
  inner().interrupt(cause);
  const Lock lock(mutex_);
  if (!interruption_) interruption_ = cause;
  interrupted_ = true;
  if (channel_) channel_->wake();
}

// Those with no name share one count, so ranks that call different collectives get an error.
std::string NamedCommunicator::name_for(const NamedRequest& request) {
  std::string kind(name_of(request.collective));
  if (!request.key.name.empty()) return fmt::format("{} \"{}\"", kind, request.key.name);
  if (request.tensors.empty()) return kind;
  return fmt::format("unnamed operation {}", ++unnamed_[request.key.ranks]);
}

NamedCommunicator::Handle NamedCommunicator::submit(NamedRequest request, std::vector<void*> data,
                                                    void* stream) {
  require_valid(request, rank(), size());
  std::vector<int>& ranks = request.key.ranks;
  if (std::ssize(ranks) == size() && std::ranges::is_sorted(ranks)) ranks.clear();
  const bool alone = size() == 1 || ranks.size() == 1;
  auto operation = std::make_shared<NamedOperation>();
  operation->data = std::move(data);
  if (std::ranges::count(request.tensors, Memory::device, &TensorSpec::memory) > 0) {
    if (options_.device == nullptr)
      throw InputError("a tensor is on a GPU, and this rank has none");
    operation->ready = options_.device->make_event();
    options_.device->record(operation->ready, stream);
  }
  if (alone) {
    operation->request = std::move(request);
    run_alone(operation);
    return operation;
  }

  const Lock lock(mutex_);
  if (failure_) std::rethrow_exception(failure_);
  if (!channel_) channel_ = options_.open_channel();
  if (!negotiation_) negotiation_.emplace(*channel_, generation(), rank(), options_.stalls);
  if (!background_.joinable()) background_ = std::thread([this] { work_in_background(); });
  request.key.name = name_for(request);
  operation->request = request;
  if (!operations_.try_emplace(request.key, operation).second) {
    throw InputError("{} is under way already; wait for it first, or use another name",
                     request.key.name);
  }
  ++unfinished_;
  enqueue(std::move(request));
  return operation;
}

void NamedCommunicator::run_alone(const Handle& operation) {
  const NamedRequest& request = operation->request;
  Matcher matcher(size());
  matcher.add(rank(), request, {});
  operation->match = std::move(matcher.take(1)[rank()].at(0));
  NamedRunner(inner(), operation->ready ? options_.device : nullptr).run({&operation, 1});
  operation->finished = true;
}

void NamedCommunicator::enqueue(NamedRequest request) {
  unsent_.push_back(std::move(request));
  if (!has_unsent_.exchange(true) && driving_) channel_->wake();
  wake_background();
}

void NamedCommunicator::wake_background() {
  if (std::exchange(background_asleep_, false)) background_needed_.notify_one();
}

bool NamedCommunicator::await(const NamedOperation& operation, Duration longest) {
  Lock lock(mutex_);
  if (longest > 0s)
    drive_until(lock, Clock::now() + longest, [&] { return operation.finished.load(); });
  for (const RequestKey& key : std::exchange(finished_names_, {})) operations_.erase(key);
  return operation.finished;
}

void NamedCommunicator::shut_down() {
  const Lock lock(mutex_);
  unnamed_.clear();
  if (negotiation_ && !failure_) enqueue({.collective = Collective::shutdown});
}

void NamedCommunicator::serve_the_rest() {
  Lock lock(mutex_);
  bool alone = rank() != 0 || !negotiation_;
  while (!alone && !failure_) {
    // Only the thread whose turn it is may ask the negotiation.
    drive_until(lock, Clock::now() + longest_nap, [&] {
      if (!lock.owns_lock()) {
        negotiation_->retire();
        alone = !negotiation_->connected() || !negotiation_->has_company();
      }
      return alone;
    });
  }
}

// `done` is called with the lock, or in this thread's turn without it.
template <typename Done>
void NamedCommunicator::drive_until(Lock& lock, Clock::time_point deadline, const Done& done) {
  ++waiters_;
  while (!done() && !failure_ && Clock::now() < deadline) {
    if (driving_) {
      if (!turn_wanted_.exchange(true)) channel_->wake();
      progressed_.wait_until(lock, std::min(deadline, Clock::now() + 1h));
      continue;
    }
    driving_ = true;
    ++waiters_turns_;
    lock.unlock();
    drive(deadline, true, done);
    lock.lock();
    driving_ = false;
    progressed_.notify_all();
  }
  if (--waiters_ == 0) turn_wanted_ = false;
  if (has_chores_ || unfinished_ > 0) wake_background();
}

// An eager thread spins, then offers its core to other ranks, and only then sleeps.
template <typename Done>
void NamedCommunicator::drive(Clock::time_point deadline, bool eager, const Done& done) {
  try {
    auto quiet_since = Clock::now();
    do {
      if (advance()) {
        quiet_since = Clock::now();
        continue;
      }
      const auto now = Clock::now();
      const auto quiet = std::chrono::ceil<Duration>(now - quiet_since);
      if (now >= deadline) break;
      if (eager && quiet <= 1ms) {
        if (now - quiet_since > 20us) ::sched_yield();
        continue;
      }
      const bool expects = unfinished_ > 0;
      // The end of what this rank last sent may be what another is waiting for.
      if (expects) inner().poll();
      if (!negotiation_->watch(expects)) continue;
      const bool idle = !eager && !expects && !negotiation_->waiting() && !channel_->sending();
      if (idle && !negotiation_->coordinates()) break;
      channel_->sleep(idle ? 1h : std::clamp(quiet, 1ms, longest_nap));
    } while (!done());
    const bool has_chores =
        negotiation_->connected() && (negotiation_->coordinates() || channel_->sending());
    const Lock lock(mutex_);
    has_chores_ = has_chores;
    serves_others_ = negotiation_->serves_others();
  } catch (const Broken& broken) {
    fail(broken, std::current_exception());
  } catch (const std::exception& error) {
    fail(Broken(std::nullopt, error.what()), std::current_exception());
  }
}

bool NamedCommunicator::advance() {
  if (interrupted_) {
    const Lock lock(mutex_);
    throw Broken(*interruption_);
  }
  if (!negotiation_->connected()) negotiation_->connect(inner());
  const bool has_requests = has_unsent_;
  if (has_requests) {
    Lock lock(mutex_);
    std::vector<NamedRequest> requests = std::exchange(unsent_, {});
    has_unsent_ = false;
    lock.unlock();
    negotiation_->request(std::move(requests));
  }
  std::vector<Match> batch = negotiation_->next();
  if (batch.empty()) return has_requests;
  run_batch(std::move(batch));
  return true;
}

void NamedCommunicator::run_batch(std::vector<Match> batch) {
  std::vector<Handle> own;
  for (Match& match : batch) {
    Handle operation;
    if (match.stand_in) {
      operation = runner_.stand_in(*match.stand_in);
    } else {
      const Lock lock(mutex_);
      operation = own.emplace_back(operations_.at(match.key));
    }
    operation->match = std::move(match);
    if (operation->match.error.empty()) {
      running_.push_back(operation);
    } else {
      operation->error = std::make_exception_ptr(Error("{}", operation->match.error));
    }
  }
  runner_.run(running_);
  running_.clear();
  const Lock lock(mutex_);
  for (const Handle& operation : own) finish(operation);
  progressed_.notify_all();
}

void NamedCommunicator::finish(const Handle& operation) {
  const NamedRequest& request = operation->request;
  // The ranks have started different numbers of operations before it.
  if (request.collective == Collective::join) unnamed_.clear();
  finished_names_.push_back(request.key);
  operation->finished = true;
  --unfinished_;
}

void NamedCommunicator::fail(const Broken& cause, const std::exception_ptr& error) {
  inner().interrupt(cause);
  negotiation_->fail(cause.what());
  if (unfinished_ > 0) {
    try {
      // Its failure tells the ranks that are already waiting for this one's data.
      inner().start({.verb = Verb::barrier});
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it is meant to fail
    }
  }
  const Lock lock(mutex_);
  failure_ = error;
  for (const auto& [key, operation] : operations_) {
    if (operation->finished) continue;
    operation->error = error;
    running_.push_back(operation);
    finish(operation);
  }
  progressed_.notify_all();
}

void NamedCommunicator::work_in_background() {
  Lock lock(mutex_);
  for (int quiet_periods = 0; !closing_;) {
    const uint64_t turns = waiters_turns_;
    background_needed_.wait_for(lock, batching_time, [this] { return closing_; });
    quiet_periods = turns == waiters_turns_ ? quiet_periods + 1 : 0;
    if (closing_ || quiet_periods == 0) continue;
    const bool urgent = unfinished_ > 0 || has_unsent_;
    if (waiters_ > 0 || failure_ || (!urgent && !has_chores_)) {
      background_asleep_ = true;
      background_needed_.wait(lock, [this] { return closing_ || !background_asleep_; });
      quiet_periods = 0;
    } else if (urgent || serves_others_ || quiet_periods >= quiet_periods_before_listening) {
      driving_ = true;
      lock.unlock();
      drive(Clock::time_point::max(), false, [this] { return turn_wanted_ || has_unsent_; });
      lock.lock();
      driving_ = false;
      progressed_.notify_all();
    }
  }
}

}  // namespace sgang::comm
