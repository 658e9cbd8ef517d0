// The pure parts of a run: its schedule, its loss scale and its queue of tasks.

#include <set>

#include "engine/train/loss_scale.h"
#include "engine/train/tasks.h"
#include "support/support.h"

namespace sgang::test {

TEST_CASE("the learning rate warms up, and then falls to its final value") {
  engine::TrainConfig config{.optimizer = {.lr = 1}, .schedule = {.warmup = 10, .final_lr = 0.2}};
  const auto after = [&](uint64_t done) { return engine::learning_rate(config, done, 110); };
  CHECK(after(5) == Approx(0.5));
  CHECK(after(10) == 1);
  CHECK(after(109) == 1);
  config.schedule.type = engine::ScheduleType::linear;
  CHECK(after(35) == Approx(0.8));
  CHECK(after(500) == Approx(0.2));
  config.schedule.type = engine::ScheduleType::cosine;
  CHECK(after(35) == Approx(0.2 + 0.4 * (1 + std::sqrt(0.5))));
  config.schedule.warmup_shape = engine::WarmupShape::log;
  CHECK(after(2) == Approx(std::log10(3)));
}

TEST_CASE("a schedule that lags has DeepSpeed's rates") {
  struct Run {
    engine::ScheduleType type;
    uint64_t steps;
    std::vector<double> rates;
  };
  // How far DeepSpeed 0.20.3 moved a weight under SGD, in each update.
  for (const Run& run :
       {Run{engine::ScheduleType::constant, 0, {0.1, 0.1, 0.6678, 1, 1, 1, 1, 1}},
        Run{engine::ScheduleType::linear, 6, {0.1, 0.1, 0.6678, 1, 1, 0.7, 0.4, 0.1}},
        Run{engine::ScheduleType::cosine, 6, {0, 0.1, 0.6678, 1, 0.775, 0.325, 0.1, 0.1}},
        Run{engine::ScheduleType::cosine, 3, {0, 0.1, 0.6678, 1, 0.1, 0.1, 0.1, 0.1}}}) {
    const engine::TrainConfig config{
        .optimizer = {.lr = 1},
        .schedule = {run.type, 3, engine::WarmupShape::log, 0.1, 0.1, run.steps, true}};
    for (uint64_t done = 0; done < run.rates.size(); ++done) {
      CAPTURE(run.type, done);
      CHECK(engine::learning_rate(config, done, 8) == Approx(run.rates[done]).margin(1e-4));
    }
  }
}

TEST_CASE("the loss scale halves at an overflow, doubles after a quiet window, and has a floor") {
  const engine::LossScaleConfig config{.window = 3, .hysteresis = 2, .least = 4};
  checkpoint::Progress progress{.loss_scale = 16};
  std::vector<double> scales;
  for (const bool overflowed : {true, true, false, false, false, true, true, true}) {
    engine::adjust_loss_scale(config, overflowed, progress);
    scales.push_back(progress.loss_scale);
  }
  CHECK(scales == std::vector<double>{16, 8, 8, 8, 16, 16, 8, 4});
  CHECK(progress.skipped == 5);
  CHECK_THROWS_WITH(engine::adjust_loss_scale(config, true, progress),
                    Contains("least loss scale"));
}

TEST_CASE("a fixed loss scale that always overflows is an error") {
  const engine::LossScaleConfig config{.dynamic = false};
  checkpoint::Progress progress;
  for (int step = 1; step < 100; ++step) engine::adjust_loss_scale(config, step != 50, progress);
  CHECK(progress.loss_scale == 1);
  CHECK_THROWS_WITH(engine::adjust_loss_scale(config, true, progress), Contains("in a row"));
}

TEST_CASE("asynchronous tasks are each committed once, whatever is late or lost") {
  const engine::TrainConfig config{.batch = 7};
  const engine::Course course{config, 100};
  constexpr uint64_t steps = 45;
  for (uint64_t seed = 0; seed < 50; ++seed) {
    Random random(seed);
    engine::TaskQueue queue(course);
    checkpoint::Progress progress;
    std::set<int> busy;
    std::set<std::pair<uint64_t, uint64_t>> committed;
    while (progress.step < steps) {
      const int worker = random.between(0, 4);
      if (busy.erase(worker) == 0) {
        if (queue.open_batches() <= busy.size() && progress.step + queue.open_batches() < steps)
          queue.open_batch(progress, 1);
        if (queue.assign(worker)) busy.insert(worker);
        continue;
      }
      if (random.below(5) == 0) {
        queue.take_back(worker);
        continue;
      }
      const engine::Position batch = queue.task_of(worker).batch;
      queue.finish(worker, progress.step + 1);
      // A death may come before the commit, after it, or not at all.
      const size_t death = random.below(8);
      if (death != 0) {
        REQUIRE(committed.emplace(batch.epoch, batch.offset).second);
        const engine::Position next = course.after(course.position(progress));
        progress = {.step = progress.step + 1, .epoch = next.epoch, .offset = next.offset};
      }
      death < 2 ? queue.recover(progress.step, true) : queue.confirm(progress.step);
      if (death < 2) busy.clear();
    }
    CHECK(queue.open_batches() == 0);
    CHECK(*committed.rbegin() == std::pair<uint64_t, uint64_t>(2, 98));
  }
}

}  // namespace sgang::test
