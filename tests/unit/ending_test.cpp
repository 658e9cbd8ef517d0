#include "launcher/supervisor/ending.h"

#include "support/support.h"

namespace sgang::test {

TEST_CASE("what becomes of a job depends on why it stopped") {
  using Kind = supervisor::Ending::Kind;
  using Action = supervisor::Verdict::Action;
  using store::State;
  spec::JobSpec job{.train = engine::TrainConfig{}};
  store::Status status;
  supervisor::Circumstances circumstances;
  const auto after = [&](Kind kind) {
    const supervisor::Verdict verdict = judge({kind}, job, status, circumstances);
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
  SECTION("a preempted job is requeued unless it ended inside its grace time") {
    const auto hear = [&](const char* state, int64_t preempted_s, int64_t end_s) {
      circumstances.hear(slurm::JobInfo{
          .state = state, .end_ms = end_s * 1000, .preempted_ms = preempted_s * 1000});
      return after(Kind::warned);
    };
    CHECK(hear("COMPLETING", 100, 100) == requeued);
    CHECK(hear("COMPLETING", 100, 101) == requeued);
    CHECK(hear("COMPLETING", 100, 102) == cancelled);
    CHECK(hear(GENERATE("RUNNING", "SIGNALING"), 100, 160) == requeued);
    CHECK(hear("COMPLETING", 100, 100) == cancelled);
    CHECK(hear("COMPLETING", 100, 159) == cancelled);
    CHECK(hear("COMPLETING", 160, 160) == requeued);
  }
  SECTION("where it cannot be requeued it exits 75") {
    circumstances.can_requeue = false;
    CHECK(after(Kind::time_limit) == std::pair(State::Suspended, Action::none));
    CHECK(judge({Kind::time_limit}, job, status, circumstances).exit_code == 75);
  }
}

}  // namespace sgang::test
