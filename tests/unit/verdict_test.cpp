#include "launcher/queue/state/verdict.h"

#include "support/support.h"

namespace sgang::test {

TEST_CASE("what becomes of a job depends on why it stopped") {
  using Kind = queue::Ending::Kind;
  using Action = queue::Verdict::Action;
  using store::State;
  spec::JobSpec job{.train = engine::TrainConfig{}};
  store::Status status;
  queue::Circumstances circumstances;
  const auto after = [&](Kind kind) {
    const queue::Verdict verdict = judge({kind}, job, status, circumstances);
    return std::pair(verdict.state, verdict.action);
  };
  const std::pair requeued{State::Restarting, Action::requeue};
  const std::pair failed{State::Failed, Action::none};
  const std::pair cancelled{State::Cancelled, Action::none};

  SECTION("the engine is requeued at the time limit only while it makes progress") {
    CHECK(after(Kind::time_limit) == requeued);
    status.saved_step = status.ledger.step_at_requeue = 5;
    CHECK(after(Kind::time_limit) == failed);
    status.saved_step = 6;
    CHECK(after(Kind::time_limit) == requeued);
  }
  SECTION("an allocation in which the ranks could not start is not held against the job") {
    status.saved_step = status.ledger.step_at_requeue = 5;
    CHECK(after(Kind::lost_nodes) == failed);
    circumstances.false_start = true;
    CHECK(after(Kind::lost_nodes) == std::pair(State::Restarting, Action::resubmit));
  }
  SECTION("a command is requeued at the time limit only up to its cap") {
    job.train.reset();
    CHECK(after(Kind::time_limit) == failed);
    job.restart.requeue = 2;
    status.ledger.capped_requeues = 1;
    CHECK(after(Kind::time_limit) == requeued);
    status.ledger.capped_requeues = 2;
    CHECK(after(Kind::time_limit) == failed);
  }
  SECTION("a signal leads to a requeue only if Slurm shows that it was no scancel") {
    CHECK(after(Kind::warned) == std::pair(State::Suspended, Action::none));
    circumstances.slurm = {.state = "RUNNING"};
    CHECK(after(Kind::warned) == std::pair(State::Suspended, Action::none));
    circumstances.slurm = {.state = "COMPLETING"};
    CHECK(after(Kind::time_limit) == cancelled);
    CHECK(after(Kind::warned) == cancelled);
    circumstances.slurm = {.state = "COMPLETING", .reason = "TimeLimit"};
    CHECK(after(Kind::warned) == requeued);
    circumstances.slurm = {.state = "COMPLETING", .restarts = 1};
    CHECK(after(Kind::warned) == std::pair(State::Restarting, Action::none));
    circumstances.slurm = {.state = "SIGNALING"};
    CHECK(after(Kind::time_limit) == requeued);
  }
  SECTION("a preempted job is requeued unless scancel ended it before Slurm did") {
    const auto hear = [&](const char* state, int64_t preempted_ms, std::optional<int64_t> end_ms) {
      circumstances.slurm = {.state = state, .end_ms = end_ms, .preempted_ms = preempted_ms};
      if (circumstances.slurm->running()) circumstances.grace_began_ms = preempted_ms;
      return after(Kind::warned);
    };
    CHECK(hear("COMPLETING", 100'000, 100'000) == requeued);
    CHECK(hear("COMPLETING", 100'000, 101'000) == requeued);
    CHECK(hear("COMPLETING", 100'000, 102'000) == cancelled);
    // squeue gives no end for a running job that has no time limit.
    CHECK(hear(GENERATE("RUNNING", "SIGNALING"), 100'000, std::nullopt) == requeued);
    CHECK(hear("COMPLETING", 100'000, 100'000) == cancelled);
    CHECK(hear("COMPLETING", 100'000, 170'000) == cancelled);
    CHECK(hear("COMPLETING", 160'000, 160'000) == requeued);
  }
  SECTION("where it cannot be requeued it exits 75") {
    circumstances.can_requeue = false;
    CHECK(after(Kind::time_limit) == std::pair(State::Suspended, Action::none));
    CHECK(judge({Kind::time_limit}, job, status, circumstances).exit_code == 75);
  }
}

}  // namespace sgang::test
