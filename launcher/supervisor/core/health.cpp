#include "launcher/supervisor/core/health.h"

#include "base/text.h"

namespace sgang::supervisor {
namespace {

constexpr Duration least_check_interval = 50ms;
// srun gives up on a launch after this long, and its end fails the ranks that have not reported.
constexpr Duration longest_prolog = 10min;

}  // namespace

Health::Health(Context& context, const Slots& slots, const Roster& roster)
    : context_(context),
      slots_(slots),
      roster_(roster),
      timers_(slots.size()),
      progressed_(context.now.time) {}

void Health::expect_report(const Slot& slot, std::optional<Duration> within) {
  Timers& timers = timers_[slot.rank] = {.heard = context_.now.time};
  if (within) {
    timers.report_by = context_.now.time + *within;
    check_by(*timers.report_by);
  } else {
    first_report_.reset();
  }
}

void Health::reported(const Slot& slot) {
  const Time now = context_.now.time;
  Timers& timers = timers_[slot.rank];
  if (!std::exchange(timers.report_by, std::nullopt) && !first_report_) first_report_ = now;
  timers.heard = now;
  check_by(now + context_.job.restart.silence);
}

bool Health::node_lives(const std::string& node) const {
  const Time lately = context_.now.time - 2 * context_.job.restart.beat_interval();
  return node == context_.allocation.batch_host ||
         std::ranges::any_of(slots_.at_home_on(node), [&](int rank) {
           const Slot& slot = slots_[rank];
           return slot.agent != 0 && slot.node() == node && timers_[rank].heard > lately;
         });
}

// A node's prolog runs before its first task of the allocation, and may take minutes longer than
// the batch host's.
Time Health::await_prolog(Time due) {
  if (!std::exchange(told_of_prolog_, true)) {
    context_.note(fmt::format(
        "still waiting for {} to report: a node's prolog may be running, or a firewall in the way",
        counted(slots_.counts().launching, "rank")));
  }
  return due + longest_prolog;
}

std::vector<Failure> Health::find_silent() {
  std::vector<Failure> found;
  if (!context_.reached(next_check_)) return found;
  const Time now = context_.now.time;
  const spec::Seconds silence = context_.job.restart.silence;
  next_check_ = Time::max();
  for (const Slot& slot : slots_) {
    const Timers& timers = timers_[slot.rank];
    std::optional<Time> due = timers.report_by;
    if (slot.agent != 0) {
      due = timers.heard + silence;
    } else if (!slot.live() || slot.state == store::State::Failed) {
      continue;
    } else if (!due && first_report_ && slot.phase == Phase::launching) {
      // srun may wait long for its step, but once one task has begun the others should soon follow.
      due = *first_report_ + 3 * silence;
      if (now >= *due && slot.home.empty()) due = await_prolog(*due);
    }
    if (due && now < *due) {
      check_by(std::max(*due, now + least_check_interval));
    } else if (due) {
      const std::string what = slot.agent != 0
                                   ? "has been silent for " + spec::format_duration(silence)
                                   : "did not report in time";
      // An agent that dies between two supervisors leaves no closed connection to tell of it.
      const bool missed = slot.agent == 0 && slot.phase != Phase::launching;
      found.push_back(agent_failure(slot, what, !missed || !node_lives(slot.node())));
    }
  }
  context_.wake_by(next_check_);
  return found;
}

uint64_t Health::highest_step() const {
  uint64_t highest = context_.status.step;
  for (const Slot& slot : slots_) {
    if (slot.has_state) highest = std::max(highest, timers_[slot.rank].step);
  }
  return highest;
}

void Health::aborted(const Slot& slot) { timers_[slot.rank].aborted = context_.now.time; }

bool Health::stalled() { return context_.reached(progressed_ + context_.job.restart.stall); }

std::string Health::stall_text() const {
  return "has made no progress for " + spec::format_duration(context_.job.restart.stall);
}

// Ranks that are waiting in a collective answer an Abort at once. One that does not is the one that
// they were waiting for. So is one that has never asked to join.
std::vector<Failure> Health::find_stuck(std::optional<Time> left_at) {
  const bool stalled = !left_at;
  std::vector<Failure> found;
  if (!context_.reached(next_stall_check_)) return found;
  const spec::Restart& restart = context_.job.restart;
  const Time now = context_.now.time;
  next_stall_check_ = now + restart.beat_interval();
  context_.wake_by(next_stall_check_);
  for (const Slot& slot : slots_) {
    if (slot.phase != Phase::running || roster_.waiting(slot.member)) continue;
    std::optional<Time> since = timers_[slot.rank].aborted;
    if (!since && slot.joined) since = left_at;
    if (stalled && !slot.joined) since = progressed_ + restart.stall;
    if (!since || now - *since < restart.silence) continue;
    found.push_back(
        agent_failure(slot, stalled ? stall_text() : "keeps the others from saving", false));
    found.back().evicted = true;
    found.back().doubtful = false;
  }
  return found;
}

}  // namespace sgang::supervisor
