#include "launcher/supervisor/core/progress.h"

#include "launcher/report/figures.h"
#include "support/support.h"

namespace sgang::test {

TEST_CASE("only the steps that are kept count as useful, and each once") {
  const spec::JobSpec job;
  supervisor::Context context{.job = job, .status = {.state = store::State::Running}};
  store::Status& status = context.status;
  supervisor::Progress progress(context, {});
  const auto hear_at = [&](const protocol::Message& message, Duration time) {
    context.now.time = supervisor::Time(time);
    progress.hear({}, message);
    status.ledger.highest_step = std::max(status.ledger.highest_step, status.step);
    progress.update();
  };
  hear_at(protocol::Joined{1, 0}, 10s);
  hear_at(protocol::Stepped{100, 1000}, 20s);
  CHECK(report::useful_share(status).value() == Approx(0.5));
  CHECK(report::seconds_left(status).value() == Approx(90));

  hear_at(protocol::Joined{2, 50}, 24s);
  hear_at(protocol::Stepped{60, 1000}, 25s);
  CHECK(report::useful_share(status).value() == Approx(6.0 / 25));
  hear_at(protocol::Evaluated{}, 36s);
  hear_at(protocol::Stepped{200, 1000}, 50s);
  CHECK(report::useful_share(status).value() == Approx(20.0 / 50));

  status.state = store::State::Failed;
  status.saved_step = 150;
  CHECK(report::useful_share(status).value() == Approx(15.0 / 50));
  CHECK(!report::seconds_left(status));
}

TEST_CASE("the history stays small however long the job runs") {
  const spec::JobSpec job;
  supervisor::Context context{.job = job};
  supervisor::Progress progress(context, {.interval_ms = 0});
  for (uint64_t step = 1; step <= 5000; ++step) {
    progress.hear({}, protocol::Stepped{step, 5000, 2.5});
    progress.hear({}, protocol::Saved{step});
  }
  const store::History history = progress.take_history().value();
  CHECK(history.points.size() <= 600);
  CHECK(history.points.front().loss == 2.5);
  CHECK(history.points.back().step == 5000);
  CHECK(history.checkpoints.size() <= 200);
  CHECK(history.checkpoints.back() == 5000);
  CHECK(!progress.take_history());
}

}  // namespace sgang::test
