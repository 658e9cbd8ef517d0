#include "launcher/supervisor/core/budget.h"

#include "launcher/queue/state/restart_limit.h"

namespace sgang::supervisor {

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
  constexpr auto forgotten_after = 1h;
  // From 128 on it was a signal.
  if (context.job.train || !slot.has_state || failure.consequence || failure.code >= 128)
    return true;
  const Time now = context.now.time;
  if (now - std::exchange(slot.last_error, now) > forgotten_after) slot.errors = 0;
  return ++slot.errors <= context.job.restart.max + (context.job.elastic() ? 1 : 0);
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
