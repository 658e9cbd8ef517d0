#include "launcher/supervisor/gang.h"

#include <algorithm>

#include "base/text.h"
#include "comm/protocol/sockets.h"
#include "launcher/plan/frameworks.h"
#include "launcher/plan/task.h"

namespace sgang::supervisor {

using store::State;

static std::vector<protocol::RoleSize> role_sizes(const spec::JobSpec& job) {
  std::vector<protocol::RoleSize> sizes;
  for (const spec::Role& role : job.roles) sizes.push_back({role.name, role.tasks()});
  return sizes;
}

Gang::Gang(const spec::Submission& submission, Journal& journal, Server& server,
           Allocation& allocation, bool echo)
    : submission_(submission),
      job_(submission.job),
      journal_(journal),
      server_(server),
      allocation_(allocation),
      echo_(echo),
      roster_(role_sizes(job_), journal.ledger().generation) {
  for (int rank = 0; rank < job_.ranks(); ++rank) {
    const plan::Replica replica = plan::replica_at(job_, rank);
    slots_.push_back({rank, replica.name(), {replica.role->name, replica.index}});
    if (spec::decides_success(job_, *replica.role, replica.index)) deciders_.push_back(rank);
  }
}

int Gang::count(const std::function<bool(const Slot&)>& test) const {
  return static_cast<int>(std::ranges::count_if(slots_, test));
}

int Gang::live() const {
  return count([](const Slot& slot) { return slot.live(); });
}

int Gang::live_workers() const {
  return count([this](const Slot& slot) { return slot.live() && !serves(slot); });
}

bool Gang::has_veterans() const { return roster_.joined() > 0; }

void Gang::expect(Slot& slot, uint64_t launch, uint64_t task) {
  slot = {.rank = slot.rank,
          .name = slot.name,
          .view = {slot.view.role, slot.view.index},
          .phase = Phase::launching,
          .launch = launch,
          .task = task,
          .home = slot.home,
          .failures = slot.failures};
  changed_ = true;
}

void Gang::enlist(Slot& slot) {
  slot.member = ++ledger().members;
  if (engine()) roster_.add(slot.member, slot.rank);
}

void Gang::launch() {
  mode_ = Mode::running;
  past_steps_ = false_start_ = roll_called_ = false;
  size_ = allocation_.ranks();
  placement_.reset();
  const std::string mpi = allocation_.mpi();
  const bool pmix = job_.train && mpi.starts_with("pmix");
  const uint64_t launch = allocation_.launch({.tasks = size_, .mpi = mpi});
  ledger().formed = false;
  roster_ = Roster(role_sizes(job_), roster_.generation());
  set_quorum(size_);
  for (Slot& slot : slots_) {
    const std::optional<int> task = plan::task_of(job_, size_, slot.rank);
    expect(slot, launch, task.value_or(0));
    if (task) {
      enlist(slot);
    } else {
      slot.phase = Phase::vacant;
    }
  }
  pmix_generation_ = pmix ? roster_.assume_generation() : 0;
  publish();
}

void Gang::adopt() {
  const std::vector<store::Holder> holders = ledger().holders;
  size_ = allocation_.ranks();
  // The ledger may be a moment out of date, and numbers must not be used twice.
  ledger().members += slots_.size();
  std::optional<Ending> decided;
  if (const auto& stored = ledger().decision) {
    decided = {static_cast<Ending::Kind>(stored->kind), stored->reason, stored->exit_code};
  }
  if (holders.empty() || (engine() && !ledger().formed)) {
    ++ledger().launches;
    return decided ? end(*decided) : launch();
  }
  set_quorum(job_.least_ranks(), job_.servers());
  for (const store::Holder& holder : holders) {
    Slot& slot = slots_.at(holder.rank);
    expect(slot, holder.launch, holder.task);
    slot.adopted = true;
    slot.member = holder.member;
    slot.due = now_ + job_.restart.silence;
    for (const store::RankStatus& known : status().ranks) {
      if (known.role == slot.view.role && known.index == slot.view.index) slot.view = known;
    }
    if (engine() && slot.member != 0) roster_.adopt(slot.member, slot.rank, 0);
  }
  if (decided) stop(*decided);
}

// A program is told where the others are, so none starts until every agent has reported.
void Gang::admit(Slot& slot) {
  if (job_.train || (engine() && ledger().formed)) return start(slot);
  slot.due.reset();
  if (std::cmp_less(by_client_.size(), size_)) return;
  for (Slot& other : slots_) {
    if (other.phase == Phase::launching) start(other);
  }
}

void Gang::start(Slot& slot) {
  if (slot.member == 0) enlist(slot);
  if (encoded_job_.empty()) encoded_job_ = spec::encode_submission(submission_);
  progressed_ = now_;
  slot.phase = Phase::running;
  slot.due.reset();
  slot.fatal.clear();
  plan::Place place{.rank = slot.rank,
                    .size = std::max(size_, live()),
                    .on_node_known = false,
                    .address = slot.endpoint.address};
  if (!job_.train && engine() && ledger().formed) {
    place.size = std::max(place.size, slot.rank + 1);
    place.master = slots_.front().endpoint;
    if (protocol::is_loopback(place.master.address) && !own_address_.empty())
      place.master.address = own_address_;
  } else if (!job_.train) {
    std::vector<protocol::Endpoint> endpoints;
    for (size_t i = 0; !placement_ && std::cmp_less(i, size_); ++i)
      endpoints.push_back(slots_[i].endpoint);
    if (!placement_) placement_.emplace(std::move(endpoints), own_address_);
    place = placement_->place(slot.rank, plan::needs_peers(job_));
  }
  place.restarts = status().restarts;
  server_.send(slot.client,
               protocol::Start{.member = slot.member,
                               .place = std::move(place),
                               .pmix_generation = ledger().formed ? 0 : pmix_generation_,
                               .echo = echo_,
                               .record = journal_.record().path(),
                               .job = encoded_job_,
                               .exports = allocation_.exports_for_agents(),
                               .saved_step = status().saved_step.value_or(0)});
}

void Gang::release(Slot& slot, Phase next) {
  if (slot.client != 0) {
    server_.send(slot.client,
                 protocol::Release{.last = ending_.has_value() || next == Phase::vacant});
    by_client_.erase(slot.client);
    leaving_.insert(std::exchange(slot.client, 0));
  }
  roster_.lose(std::exchange(slot.member, 0), slot.name + " has left");
  slot.phase = next;
  slot.due.reset();
  changed_ = true;
}

void Gang::stop(Ending ending) {
  if (mode_ != Mode::running || (engine() && !ledger().formed)) {
    // Whatever else was under way, the user's word is final.
    const bool overrides = ending.kind == Ending::Kind::cancelled && ending_ &&
                           ending_->kind > Ending::Kind::cancelled;
    if (overrides) ending_ = ending;
    if (!ending_) end(std::move(ending));
    return;
  }
  if (ending.kind == Ending::Kind::succeeded && job_.linger) signal_at_ = now_ + *job_.linger;
  journal_.note(ending.reason + (signal_at_ ? "; waiting for the others" : "; stopping the ranks"));
  ending_ = std::move(ending);
  mode_ = Mode::stopping;
  changed_ = true;
  deadline_ = signal_at_.value_or(now_) + job_.restart.grace;
  for (Slot& slot : slots_) {
    if (!slot.live()) continue;
    if (!engine() && slot.phase == Phase::running) {
      if (!signal_at_) signal(slot);
    } else if (roster_.has_joined(slot.member)) {
      server_.send(slot.client, protocol::Stop{});
    } else {
      release(slot, Phase::vacant);
    }
  }
  set_quorum(1);
}

void Gang::signal(const Slot& slot) {
  server_.send(slot.client, protocol::Signal{spec::warning_signals().at(job_.restart.signal)});
}

void Gang::end(Ending ending) {
  ending_ = std::move(ending);
  if (mode_ < Mode::draining) drain();
}

void Gang::drain() {
  mode_ = Mode::draining;
  deadline_ = now_ + 10s;
  roster_ = Roster(role_sizes(job_), roster_.generation());
  for (Slot& slot : slots_) {
    if (slot.phase != Phase::vacant) release(slot, Phase::done);
  }
}

void Gang::finish_draining() {
  // srun has the ranks' last output to pass on, but it would wait for a dead node.
  const bool busy = !leaving_.empty() || (allocation_.launches_running() && lost_nodes_.empty());
  // The agents are keeping their ranks' last lines until the record can be written.
  if (journal_.in_outage()) deadline_ = std::max(deadline_, now_ + 2s);
  if (busy && now_ < deadline_) return;
  allocation_.end_launches();
  if (!call_the_roll()) return;
  if (ending_) {
    mode_ = Mode::over;
    publish();
  } else if (now_ >= relaunch_at_) {
    status().count_restart(unix_ms(), status().reason);
    launch();
  }
}

spec::RestartPolicy Gang::policy(const Slot& slot) const {
  return job_.restart_policy(*plan::replica_at(job_, slot.rank).role);
}

void Gang::check_success() {
  if (live() == 0) {
    // A supervisor that has taken over may have missed the news of the last checkpoint.
    if (!job_.stepping || !ledger().formed || slots_.front().adopted)
      return end({Ending::Kind::succeeded});
    const auto told = std::ranges::find_if(slots_, [](const Slot& s) { return !s.fatal.empty(); });
    return end(queue::after_steps(status(), told != slots_.end() ? told->fatal : ""));
  }
  if (deciders_.empty()) return;
  if (std::ranges::none_of(deciders_, [this](int rank) { return slots_[rank].live(); })) {
    stop({Ending::Kind::succeeded,
          fmt::format("{} has succeeded",
                      job_.success == "all" ? "every deciding rank" : job_.success)});
  }
}

// A program that is away from its loop, as in an evaluation, saves early. It gets a little longer
// to come back, and is then not waited for: it will do that work again when it resumes.
void Gang::watch_stop() {
  constexpr Duration time_to_return = 5s;
  const bool saved = job_.stepping && engine() && status().saved_step == status().step;
  saved_since_ = saved ? saved_since_.value_or(now_) : std::optional<Clock::time_point>();
  const bool away = saved_since_ && now_ >= *saved_since_ + time_to_return;
  if (live() > 0 && now_ < deadline_ && !away) return;
  if (live() > 0) {
    journal_.note(saved ? "every step is saved; ending the ranks"
                        : "restart.grace has run out; killing the ranks");
  }
  if (engine() && !concluded_ && !saved)
    ending_->reason += " (the steps since its last checkpoint were not saved)";
  drain();
}

void Gang::tick() {
  now_ = stopwatch_.now();
  watch();
  // A command may take any time to reach its loop.
  if (engine() && mode_ == Mode::running && (job_.train || ledger().formed)) watch_progress();
  if (mode_ == Mode::running && engine() && ledger().formed) resize();
  if (mode_ == Mode::running && !engine()) check_success();
  if (signal_at_ && now_ >= *signal_at_) {
    signal_at_.reset();
    for (const Slot& slot : slots_) {
      if (slot.phase == Phase::running) signal(slot);
    }
  }
  if (mode_ == Mode::stopping) watch_stop();
  if (mode_ == Mode::draining) finish_draining();
  set_quorum(quorum_.members, quorum_.servers);
  deliver_letters();

  if (now_ >= next_beat_) {
    next_beat_ = now_ + job_.restart.beat_interval();
    for (const auto& [client, slot] : by_client_) server_.send(client, protocol::Beat{});
  }
  // A large job's status is long, and is written less often.
  const auto least_gap = std::chrono::microseconds(250 * slots_.size());
  const auto since = now_ - published_;
  if (since >= least_gap && (changed_ || since >= job_.restart.beat_interval())) publish();
}

// The others wait for rank 0's replacement, unless one has failed already.
void Gang::set_quorum(size_t members, int servers) {
  const Slot& first = slots_.front();
  quorum_ = {members, servers,
             mode_ == Mode::running && first.live() && !first.retiring && first.failures < 2};
  roster_.set_quorum(quorum_);
}

void Gang::deliver_letters() {
  const std::vector<Outgoing> letters = roster_.take_messages();
  if (letters.empty()) return;
  std::map<MemberId, Slot*> by_member;
  for (Slot& slot : slots_) by_member[slot.member] = &slot;
  const protocol::Message* encoded = nullptr;
  protocol::Channel::Line line;
  for (const auto& [to, slot, message] : letters) {
    const auto it = by_member.find(to);
    if (it == by_member.end()) continue;
    if (std::holds_alternative<protocol::Issue>(*message)) {
      progressed_ = now_;
      if (status().saved_step && !roster_.has_state(to))
        server_.send(it->second->client, protocol::Saved{*status().saved_step});
    }
    if (std::holds_alternative<protocol::Abort>(*message)) it->second->aborted = now_;
    if (std::exchange(encoded, message.get()) != message.get())
      line = protocol::Channel::line_of(*message);
    server_.send(it->second->client, line);
  }
}

void Gang::publish() {
  status().ranks.clear();
  ledger().holders.clear();
  ledger().generation = roster_.generation();
  if (ending_) {
    ledger().decision = {static_cast<int>(ending_->kind), ending_->reason, ending_->exit_code};
  }
  for (const Slot& slot : slots_) {
    if (slot.phase == Phase::vacant) continue;
    status().ranks.push_back(slot.view);
    if (mode_ < Mode::draining) {
      ledger().holders.push_back({slot.rank, slot.launch, slot.task, slot.member});
    }
  }
  if (!ending_) {
    const bool all_started = std::ranges::none_of(slots_, [&](const Slot& slot) {
      return slot.live() && !slot.view.pid && !ledger().formed;
    });
    if (mode_ == Mode::draining) {
      status().state = State::Restarting;
    } else if (all_started) {
      status().state = State::Running;
      status().reason.clear();
    }
  }
  journal_.publish();
  published_ = now_;
  changed_ = false;
}

}  // namespace sgang::supervisor
