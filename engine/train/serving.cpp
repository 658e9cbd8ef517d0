#include "engine/train/serving.h"

#include <algorithm>
#include <bit>
#include <thread>

#include "base/text.h"

namespace sgang::engine {
namespace {

template <typename T>
comm::Operation message(comm::Verb verb, T& value, int peer) {
  // How long a peer may take is for the supervisor to say.
  return {.verb = verb,
          .buffer = comm::Buffer::of(std::span(&value, 1)),
          .peer = peer,
          .timeout = 24h * 365};
}

}  // namespace

void Serving::begin_generation(Session& session) {
  session_ = &session;
  if (session.take_went_back()) queue_.clear();
  queue_.recover(progress().step, config_.async);
  workers_.clear();
  free_.assign(strategy_.workers().begin(), strategy_.workers().end());
  terms_taken_ = 0;
  score_ = {};
}

bool Serving::run(uint64_t until) {
  if (!able()) {
    std::this_thread::sleep_for(10ms);
  } else if (!strategy_.holds_state()) {
    work();
  } else if (session_->communicator().rank() == leader()) {
    lead(until);
  } else {
    follow();
  }
  return session_->agree(leader(), queue_.open_batches() == 0);
}

void Serving::tell(int rank, const Order& order) {
  message_ = order;
  session_->communicator().run(message(comm::Verb::send, message_, rank));
}

Serving::Order Serving::hear() {
  session_->communicator().run(message(comm::Verb::receive, message_, leader()));
  return message_;
}

void Serving::work() {
  for (;;) {
    const Order order = hear();
    if (order.pull) strategy_.pull();
    if (order.kind == Order::Kind::rest) return;
    if (order.kind == Order::Kind::push) {
      strategy_.push();
      continue;
    }
    score_ = hooks_.compute(order.task, order.loss_scale);
    strategy_.reduce();
    session_->communicator().run(message(comm::Verb::send, score_, leader()));
  }
}

void Serving::follow() {
  for (Order order = hear(); order.kind != Order::Kind::rest; order = hear()) obey(order);
}

void Serving::obey(const Order& order) {
  if (order.kind == Order::Kind::send_weights) strategy_.send_weights(order.worker);
  if (order.kind == Order::Kind::take_term)
    strategy_.take_term(order.worker, order.term, order.task.parts);
  if (order.kind != Order::Kind::commit) return;
  strategy_.meet();
  session_->commit(
      session_->decide(course_.after(course_.position(progress())), order.lr, order.loss_scale));
}

void Serving::command(const Order& order) {
  for (const int server : strategy_.servers()) {
    if (server != leader()) tell(server, order);
  }
  obey(order);
}

void Serving::lead(uint64_t until) {
  const auto began = Clock::now();
  for (hand_out(until); queue_.open_batches() > 0; hand_out(until)) {
    const uint64_t before = progress().step;
    while (!accept_a_gradient()) await_a_worker();
    if (progress().step > before && session_->wants_agreement(began)) until = 0;
  }
  for (const int worker : strategy_.workers()) send_to(worker, {.kind = Order::Kind::rest});
  command({.kind = Order::Kind::rest});
}

void Serving::hand_out(uint64_t until) {
  const TrainConfig& train = course_.config;
  const size_t parts = config_.async                ? 1
                       : train.reproducible         ? train.shards
                       : config_.grads_to_wait != 0 ? config_.grads_to_wait
                                                    : strategy_.workers().size();
  while (!free_.empty()) {
    const int worker = free_.front();
    if (const std::optional<Task> task = queue_.assign(worker)) {
      free_.pop_front();
      Worker& state = workers_[worker];
      state.loss_scale = progress().loss_scale;
      send_to(worker,
              {.kind = Order::Kind::compute, .task = *task, .loss_scale = state.loss_scale});
      state.computing =
          session_->communicator().start(message(comm::Verb::receive, state.score, worker));
      continue;
    }
    const size_t open = queue_.open_batches();
    if (progress().step + open >= until || (open > 0 && !config_.async)) return;
    queue_.open_batch(progress(), parts);
  }
}

void Serving::send_to(int worker, Order order) {
  order.pull = std::exchange(workers_[worker].version, progress().step) != progress().step;
  tell(worker, order);
  if (order.pull) command({.kind = Order::Kind::send_weights, .worker = worker});
}

// The longest at work is looked at first, so that quick ones cannot keep it waiting.
void Serving::await_a_worker() {
  std::map<comm::Ticket, Worker*> busy;
  for (auto& [rank, worker] : workers_) {
    if (worker.computing) busy[*worker.computing] = &worker;
  }
  std::vector<comm::Ticket> tickets;
  for (const auto& [ticket, worker] : busy) tickets.push_back(ticket);
  Worker& finished = *busy[tickets[session_->communicator().wait_any(tickets)]];
  finished.computing.reset();
  finished.done = true;
}

bool Serving::accept_a_gradient() {
  // A reproducible sum takes its terms in order.
  const auto ready = std::ranges::find_if(workers_, [&](const auto& entry) {
    return entry.second.done &&
           (!course_.config.reproducible || queue_.task_of(entry.first).part == terms_taken_);
  });
  if (ready == workers_.end()) return false;
  auto& [rank, worker] = *ready;
  worker.done = false;
  free_.push_back(rank);
  const uint64_t step = progress().step;
  const uint64_t staleness = step - *worker.version;
  if (staleness > config_.staleness) {
    queue_.take_back(rank);
    if (std::has_single_bit(++too_stale_)) {
      log_line(fmt::format("{} so far came too late for train.ps.staleness, to be computed again",
                           counted(too_stale_, "gradient")));
    }
    return true;
  }

  require_finite(worker.score.loss, "loss", step + 1);
  const Task task = queue_.task_of(rank);
  tell(rank, {.kind = Order::Kind::push});
  command({.kind = Order::Kind::take_term, .worker = rank, .term = terms_taken_, .task = task});
  score_ += worker.score;
  const bool last = ++terms_taken_ == task.parts;
  queue_.finish(rank, last ? std::optional(step + 1) : std::nullopt);
  if (!last) return true;

  terms_taken_ = 0;
  const double lr = course_.lr(progress()) /
                    static_cast<double>(config_.scale_lr ? std::max<uint64_t>(staleness, 1) : 1);
  command({.kind = Order::Kind::commit, .loss_scale = worker.loss_scale, .lr = lr});
  queue_.confirm(progress().step);
  hooks_.stepped(task.samples, std::exchange(score_, {}), lr);
  return true;
}

}  // namespace sgang::engine
