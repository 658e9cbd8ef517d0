#include <algorithm>
#include <ranges>

#include "base/text.h"
#include "launcher/supervisor/gang.h"

namespace sgang::supervisor {
namespace {

using store::State;

Duration back_off(int failures) {
  return failures <= 0 ? 0ms : std::min<Duration>(250ms * (1 << std::min(failures, 10)), 60s);
}

}  // namespace

// The job fails, but ranks that have outlived the failure save their steps first.
void Gang::give_up(const Slot& failed, Ending ending) {
  const bool survivors = std::ranges::any_of(
      slots_, [&](const Slot& other) { return other.live() && roster_.has_joined(other.member); });
  if (!engine() || !ledger().formed || mode_ != Mode::running || failed.live() || !survivors)
    return end(std::move(ending));
  stop(std::move(ending));
  release(slots_[failed.rank], Phase::done);
}

// The same for ranks that cannot work together. Where each has the whole state, the oldest saves
// it.
void Gang::give_up_alone(Ending ending) {
  fruitless_.clear();
  const bool replicated = !job_.train || job_.train->strategy == engine::StrategyKind::allreduce;
  if (!replicated || !ledger().formed) return end(std::move(ending));
  stop(std::move(ending));
  const Slot& oldest = *std::ranges::min_element(
      slots_, {}, [](const Slot& slot) { return std::pair(!slot.live(), slot.member); });
  for (Slot& slot : slots_) {
    if (slot.live() && &slot != &oldest) release(slot, Phase::done);
  }
}

// Counts a failure against restart.max. False if the job has ended for it.
bool Gang::strike(const Slot& slot, const std::string& reason, int code) {
  fruitless_.clear();
  const int survivors = count([](const Slot& other) { return other.phase == Phase::running; });
  const bool goes_on = job_.elastic() && ledger().formed && survivors >= job_.least_ranks();
  const bool echo = slot.member <= struck_at_.first && roster_.generation() == struck_at_.second;
  const bool harmless = goes_on && !roster_.has_joined(slot.member) && has_veterans();
  if (!echo && !harmless) {
    ++ledger().strikes;
    struck_at_ = {ledger().members, roster_.generation()};
  }
  if (policy(slot) != spec::RestartPolicy::never &&
      ledger().strikes <= job_.restart.max + (goes_on ? 1 : 0)) {
    // A job of fixed size that has lost a node is counted when it starts again elsewhere.
    if (engine() && ledger().formed && (job_.elastic() || !lost_nodes_.contains(slot.view.node))) {
      status().count_restart(unix_ms(), reason, job_.elastic());
    }
    return true;
  }
  if (ledger().strikes > 1) {
    journal_.note(fmt::format("giving up after {} in a row; restart.max is {}",
                              counted(ledger().strikes, "failure"), job_.restart.max));
  }
  give_up(slot, {Ending::Kind::failed, reason, code});
  return false;
}

void Gang::relaunch(const Slot& slot, const std::string& reason, int code) {
  if (!strike(slot, reason, code)) return;
  const Duration delay = back_off(ledger().strikes);
  journal_.note(fmt::format("{}\nrestarting every rank in {:g} s", reason, to_seconds(delay)));
  status().reason = reason;
  relaunch_at_ = now_ + delay;
  drain();
}

void Gang::fail_for_good(const Slot& slot, int code) {
  // A program reports no loss for the step that fails, and an older one would mislead.
  if (job_.stepping) status().loss.reset();
  end({Ending::Kind::failed, fmt::format("{}: {}", slot.name, slot.fatal), code});
}

void Gang::program_failed(Slot& slot, const std::string& what, const std::string& detail,
                          int code) {
  const std::string reason = fmt::format("{} on {} {}", slot.name, slot.view.node, what);
  slot.view.state = State::Failed;
  slot.phase = Phase::done;
  // A newcomer's trouble, such as a node that lacks the data, is no reason to end the others' work.
  if (!slot.fatal.empty() && (roster_.has_joined(slot.member) || !has_veterans()))
    return fail_for_good(slot, code);
  // But a job of fixed size has no other place for it.
  if (!slot.fatal.empty() && !job_.elastic() && mode_ == Mode::running) {
    return give_up(
        slot,
        {Ending::Kind::failed,
         fmt::format("the replacement for {} cannot start: {}", slot.name, slot.fatal), code});
  }
  // Where no rank outlives another, the one that has given up need not be the first to exit.
  for (const Slot& other : slots_) {
    if (!engine() && other.live() && !other.fatal.empty()) return fail_for_good(other, code);
  }
  // From 128 on it was a signal, which says nothing about the program. Nor does a crash after a
  // warning, whose signal may have killed the program's helpers.
  if (policy(slot) == spec::RestartPolicy::exit_code && code < 128 && mode_ == Mode::running)
    return give_up(slot, {Ending::Kind::failed, reason + detail, code});
  if (!engine() || !ledger().formed) return relaunch(slot, reason + detail, code);

  const bool replace = mode_ == Mode::running && !slot.retiring;
  if (replace && !strike(slot, reason + detail, code)) return;
  journal_.note(reason + detail);
  roster_.lose(std::exchange(slot.member, 0), fmt::format("lost {} ({})", slot.name, what));
  if (!replace) return release(slot, Phase::vacant);
  rest(slot, std::max(slot.failures++, ledger().strikes - 1));
}

void Gang::rest(Slot& slot, int failures) {
  slot.phase = Phase::resting;
  slot.view = {slot.view.role, slot.view.index, slot.view.node, std::nullopt, State::Restarting};
  slot.aborted.reset();
  slot.due = now_ + back_off(failures);
}

void Gang::agent_lost(Slot& slot, const std::string& what, bool with_node) {
  const std::string node = slot.view.node.empty() ? slot.home : slot.view.node;
  const std::string reason =
      fmt::format("{}{} {}", slot.name, node.empty() ? "" : " on " + node, what);
  // If it still lives it will call again, and be released then.
  server_.drop(slot.client);
  by_client_.erase(std::exchange(slot.client, 0));
  changed_ = true;
  if (!slot.live()) return;
  if (with_node && !node.empty()) lose_node(node);
  // If the node comes back while it is still in the step, srun aborts the step, --no-kill or not.
  give_back_ |= with_node && slot.launch != 0;
  const bool had_program = slot.phase == Phase::running;
  const bool all_reported =
      count([](const Slot& one) { return one.live() && one.view.node.empty(); }) == 0;
  slot.phase = Phase::done;
  slot.view.state = State::Failed;

  const bool restarts_whole = !engine() || !ledger().formed;
  if (mode_ == Mode::running && restarts_whole) {
    false_start_ = !all_reported;
    if (!with_node) return relaunch(slot, reason, exit_failure);
    if (strike(slot, reason, exit_failure)) end({Ending::Kind::lost_nodes, reason});
    return;
  }
  const bool replace = mode_ == Mode::running && !slot.retiring;
  if (replace && had_program && !strike(slot, reason, exit_failure)) return;
  journal_.note(reason);
  roster_.lose(std::exchange(slot.member, 0), fmt::format("lost {} ({})", slot.name, what));
  release(slot, Phase::vacant);
}

void Gang::lose_node(const std::string& node) {
  lost_nodes_.insert(node);
  ledger().lost_nodes[node] = unix_ms();
}

// After a false start, moves the job if it was given a dead node. False until that is known.
bool Gang::call_the_roll() {
  if (!false_start_ || roll_called_ || (ending_ && ending_->kind != Ending::Kind::lost_nodes))
    return true;
  const auto absent = allocation_.absent_nodes();
  if (!absent) return false;
  roll_called_ = true;
  for (const std::string& node : *absent) lose_node(node);
  if (!absent->empty())
    ending_ = {Ending::Kind::lost_nodes, "Slurm cannot start a task on " + join(*absent, ", ")};
  return true;
}

void Gang::launch_at_home(Slot& slot) {
  std::vector<std::string> homes;
  for (const Slot& each : slots_) homes.push_back(each.home);
  expect(slot, allocation_.launch(plan::replacement(job_, slot.rank, homes)), 0);
  slot.due = now_ + job_.restart.silence;
}

void Gang::watch() {
  const std::map<uint64_t, process::Exit> ended = allocation_.reap();
  const std::string silent =
      fmt::format("has been silent for {}", spec::format_duration(job_.restart.silence));
  for (Slot& slot : slots_) {
    if (mode_ >= Mode::draining) return;
    const auto srun = ended.find(slot.launch);
    if (slot.phase == Phase::launching && srun != ended.end()) {
      agent_lost(slot, "could not be started: srun " + srun->second.text(), ledger().formed);
    } else if (slot.phase == Phase::launching && slot.due && now_ >= slot.due) {
      agent_lost(slot, "did not report in time", true);
    } else if (slot.client != 0 && now_ - slot.heard > job_.restart.silence) {
      agent_lost(slot, silent, true);
    } else if (slot.phase == Phase::resting && now_ >= slot.due) {
      start(slot);
    }
  }
}

// Ranks that are waiting in a collective answer an Abort at once. One that does not is the one that
// they were waiting for.
void Gang::watch_progress() {
  if (now_ - progressed_ < job_.restart.stall) return;
  const std::string stuck = "has made no progress for " + spec::format_duration(job_.restart.stall);
  roster_.interrupt("the job " + stuck);
  for (Slot& slot : slots_) {
    if (mode_ != Mode::running || slot.phase != Phase::running) continue;
    if (slot.aborted && now_ - *slot.aborted > job_.restart.silence) agent_lost(slot, stuck, false);
  }
}

void Gang::retire(Slot& slot) {
  slot.retiring = true;
  give_back_ |= slot.launch != 0;
  if (roster_.has_joined(slot.member)) {
    roster_.retire(slot.member);
  } else {
    release(slot, Phase::vacant);
  }
}

// Slurm would start a job on a dead node for as long as it has not noticed.
std::vector<std::string> Gang::full_or_lost_nodes() const {
  std::set<std::string> nodes = lost_nodes_;
  std::map<std::string, int> replicas;
  for (const Slot& slot : slots_) {
    const std::string& node = slot.view.node;
    if (slot.live() && !serves(slot) && !node.empty() &&
        ++replicas[node] == job_.roles.front().per_node)
      nodes.insert(node);
  }
  return {nodes.begin(), nodes.end()};
}

// No joining job brings a server, so each needs its own node. False if one has lost it.
bool Gang::replace_servers() {
  for (Slot& slot : slots_) {
    if (!serves(slot) || slot.phase != Phase::vacant) continue;
    if (slot.home.empty() || lost_nodes_.contains(slot.home)) {
      stop({Ending::Kind::lost_nodes, slot.name + " has lost its node"});
      return false;
    }
    launch_at_home(slot);
  }
  return true;
}

void Gang::give_back_nodes() {
  give_back_ = false;
  // scontrol refuses to resize one.
  if (job_.heterogeneous()) return;
  std::set<std::string> used;
  for (const Slot& slot : slots_) {
    if (slot.live() && slot.launch != 0) used.insert(slot.home);
  }
  allocation_.keep_only(std::move(used));
}

void Gang::resize() {
  if (!replace_servers()) return;
  const store::Request request = journal_.request();
  const int least = job_.least_ranks() - job_.servers();
  const int most = job_.ranks() - job_.servers();
  const int wanted =
      request.replicas == 0 ? most : std::clamp(request.replicas - job_.servers(), least, most);
  const auto workers = std::span(slots_).first(most);
  int staying =
      count([this](const Slot& slot) { return slot.live() && !slot.retiring && !serves(slot); });

  if (staying > wanted) journal_.note(fmt::format("shrinking to {}", counted(wanted, "replica")));
  for (const bool guests_only : {true, false}) {
    for (Slot& slot : std::views::reverse(workers)) {
      if (staying <= wanted || !slot.live() || slot.retiring || (guests_only && slot.launch != 0)) {
        continue;
      }
      retire(slot);
      --staying;
    }
  }
  if (give_back_ && staying >= least && staying == live_workers() && leaving_.empty())
    give_back_nodes();

  for (Slot& slot : workers) {
    if (staying >= wanted || slot.phase != Phase::vacant || slot.home.empty() ||
        lost_nodes_.contains(slot.home) || allocation_.gave_back(slot.home)) {
      continue;
    }
    launch_at_home(slot);
    ++staying;
  }

  if (live_workers() < least) {
    return stop({Ending::Kind::lost_nodes, fmt::format("{} left, and the job needs {}",
                                                       counted(live_workers(), "replica"), least)});
  }
  const int guests = count([](const Slot& slot) { return slot.live() && slot.launch == 0; });
  const int allowed = std::max(job_.policy.joining_jobs.value_or(INT32_MAX) - guests, 0);
  allocation_.seek_joiners(std::min(wanted - staying, allowed), request.partition, own_address_,
                           [this] { return full_or_lost_nodes(); });
}

}  // namespace sgang::supervisor
