#include "launcher/supervisor/core/budget.h"

#include "launcher/queue/state/restart_limit.h"

namespace sgang::supervisor {
namespace {

// From 128 on it was a signal.
bool is_own_error(const Failure& failure) { return !failure.consequence && failure.code < 128; }

int add_error(int& errors, Time& last, Time now) {
  constexpr auto forgotten_after = 1h;
  if (now - std::exchange(last, now) > forgotten_after) errors = 0;
  return ++errors;
}

}  // namespace

Duration back_off(int failures) {
  return failures <= 0 ? 0ms : std::min<Duration>(250ms * (1 << std::min(failures, 10)), 60s);
}

void count_failure(Context& context, MemberId member, const Failure& failure) {
  JobState& state = context.state;
  store::Ledger& ledger = context.ledger();
  if (member != 0 && member <= state.counted_member &&
      ledger.generation == state.counted_generation) {
    return;
  }
  ++ledger.failures;
  state.counted_member = ledger.members;
  state.counted_generation = ledger.generation;
  state.doubtful_failures = failure.doubtful ? state.doubtful_failures + 1 : 0;
}

bool within_budget(const Context& context, const Slot& failed, int spare) {
  const spec::JobSpec& job = context.job;
  return queue::may_restart(job.restart_policy(*failed.role), context.status.ledger.failures,
                            job.restart.max + spare);
}

bool count_error(const Context& context, Slot& slot, const Failure& failure) {
  if (context.job.train || !slot.has_state || !is_own_error(failure)) return true;
  return add_error(slot.errors, slot.last_error, context.now.time) <=
         context.job.restart.max + (context.job.elastic() ? 1 : 0);
}

bool count_script_error(Context& context, const Failure& failure) {
  if (!failure.of_program || !is_own_error(failure)) return true;
  JobState& state = context.state;
  return add_error(state.script_errors, state.last_script_error, context.now.time) <=
         context.job.restart.max;
}

void count_progress(Context& context, uint64_t step) {
  store::Ledger& ledger = context.ledger();
  if (step <= ledger.highest_step) return;
  ledger.highest_step = step;
  ledger.failures = context.state.doubtful_failures = 0;
}

void forgive_doubtful_failures(Context& context) {
  context.ledger().failures -= std::exchange(context.state.doubtful_failures, 0);
}

}  // namespace sgang::supervisor
