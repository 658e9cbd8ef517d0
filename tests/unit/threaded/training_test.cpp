#include "gang.h"

namespace sgang::test {
namespace {

using enum engine::StrategyKind;

constexpr std::array strategies{allreduce, zero1, zero2, zero3, ps};

double relative_difference(const Trained& trained, const Trained& wanted) {
  double worst = 0;
  double largest = 0;
  for (size_t i = 0; i < wanted.weights.size(); ++i) {
    worst = std::max<double>(worst, std::abs(trained.weights.at(i) - wanted.weights[i]));
    largest = std::max<double>(largest, std::abs(wanted.weights[i]));
  }
  return worst / largest;
}

engine::TrainConfig twenty_sgd_steps(const std::string& model) {
  engine::TrainConfig config = small_bert();
  config.bert.layers = 1;
  config.model = engine::ModelChoice::parse(model);
  config.hidden = {50, 20};
  config.steps = 20;
  config.batch = 16;
  config.evaluate_every = 15;
  config.optimizer = {.type = engine::OptimizerType::sgd, .lr = 0.02, .momentum = 0.9};
  return config;
}

engine::TrainConfig reproducible_adam(const std::string& model) {
  engine::TrainConfig config = twenty_sgd_steps(model);
  config.reproducible = true;
  config.shards = 5;
  config.optimizer = {};
  config.clip = 0.5;
  return config;
}

void kill_first_and_third(comm::MemberId id, const engine::Batch& batch, float& /*scale*/) {
  if ((id == 1 && batch.epoch == 1) || (id == 3 && batch.epoch == 2)) throw Death();
}

}  // namespace

TEST_CASE("every synchronous strategy matches one process after 20 SGD steps") {
  const engine::TrainConfig config = twenty_sgd_steps(GENERATE("mlp", "cnn", "bert"));
  const Trained alone = train_on({}, config);
  int workers = static_cast<unsigned char>(config.model.text().front());
  for (const auto strategy : strategies) {
    workers = 2 + (workers + 2) % 3;
    CAPTURE(config.model.text(), strategy, workers);
    CHECK(relative_difference(train_on({strategy, workers}, config), alone) < 1e-5);
  }
  const Meddler drop = [](comm::MemberId id, const engine::Batch&, float& scale) {
    if (id == 3) scale = 0;
  };
  CHECK(relative_difference(train_on({allreduce, 3, drop}, config), alone) > 1e-3);
}

TEST_CASE("accumulation changes nothing, and clipping is the same under every strategy") {
  engine::TrainConfig config = twenty_sgd_steps("mlp");
  const Trained unclipped = train_on({}, config);
  config.clip = 0.1;
  const Trained alone = train_on({}, config);
  CHECK(relative_difference(alone, unclipped) > 1e-2);
  config.micro_batch = 2;
  config.ps.grads_to_wait = 2;
  for (const auto strategy : strategies) {
    CAPTURE(strategy);
    CHECK(relative_difference(train_on({strategy, 3}, config), alone) < 1e-5);
  }
}

TEST_CASE("a clipped step has the length of the limit") {
  engine::TrainConfig config = twenty_sgd_steps("mlp");
  config.optimizer = {.type = engine::OptimizerType::sgd, .lr = 2};
  config.clip = 0.01;
  config.steps = 1;
  const std::vector<float> before = train_on({}, config).weights;
  config.steps = 2;
  const std::vector<float> after = train_on({}, config).weights;
  double squares = 0;
  for (size_t i = 0; i < after.size(); ++i) squares += std::pow(after[i] - before[i], 2);
  CHECK(std::sqrt(squares) == Approx(0.02).epsilon(1e-3));
}

TEST_CASE("a reproducible run has the same bits under any strategy, through deaths") {
  const engine::TrainConfig config = reproducible_adam(GENERATE("cnn", "bert"));
  const std::vector<float> alone = train_on({}, config).weights;
  for (const auto strategy : strategies) {
    CAPTURE(config.model.text(), strategy);
    const Trained trained = train_on({strategy, 4, kill_first_and_third}, config);
    CHECK((trained.weights == alone));
    // The servers' ranks change twice, and their shares must not.
    if (strategy == allreduce || strategy == ps) CHECK(trained.resumes == 0);
  }
}

TEST_CASE("rank 0's replacement takes up the run, with addresses fetched across hosts") {
  const engine::TrainConfig config = reproducible_adam("mlp");
  const std::vector<float> alone = train_on({}, config).weights;
  for (const auto strategy : strategies) {
    CAPTURE(strategy);
    const Trained trained = train_on({.strategy = strategy,
                                      .workers = 4,
                                      .meddle = kill_first_and_third,
                                      .hosts = 2,
                                      .replacements = 2},
                                     config);
    CHECK((trained.weights == alone));
    if (strategy == allreduce || strategy == ps) CHECK(trained.resumes == 0);
  }
}

TEST_CASE("with its checkpoints gone, a run goes on only if some rank has the state") {
  const TemporaryDirectory directory;
  engine::TrainConfig config = reproducible_adam("mlp");
  config.steps = 3;
  train_on({.directory = directory.path()}, config);
  const Meddler remove_and_die = [&](comm::MemberId id, const engine::Batch&, float&) {
    if (id != 1) return;
    // In one move, since rank 0 would clear away a checkpoint that is half removed.
    fs::rename(checkpoint::Directory(directory.path()).committed().at(0).path,
               directory.path() / "away");
    throw Death();
  };
  config.steps = 5;
  Ranks ranks{.workers = 2, .meddle = remove_and_die, .directory = directory.path()};
  const auto lost = Contains("has saved step 3 in " + directory.path().native());
  SECTION("a survivor has") { CHECK(train_on(ranks, config).resumes == 1); }
  SECTION("a survivor has only its share") {
    ranks.strategy = zero1;
    CHECK_THROWS_WITH(train_on(ranks, config), lost);
  }
  SECTION("there is only a replacement") {
    ranks.workers = ranks.replacements = 1;
    CHECK_THROWS_WITH(train_on(ranks, config), lost);
  }
}

TEST_CASE("each strategy's checkpoint resumes under each other, on other ranks") {
  engine::TrainConfig config = reproducible_adam("mlp");
  const TemporaryDirectory directory;
  config.steps = 0;
  // Strides of 1 to 4 round five strategies make every ordered pair.
  const auto go_on = [&](size_t strategy) {
    config.steps += 1;
    const int workers = 1 + static_cast<int>(config.steps % 3);
    return train_on({strategies.at(strategy % 5), workers, {}, false, directory.path()}, config);
  };
  Trained passed_on = go_on(0);
  for (size_t turn = 0; turn < 20; ++turn) passed_on = go_on((turn % 5 + 1) * (turn / 5 + 1));
  CHECK((passed_on.weights == train_on({}, config).weights));
}

TEST_CASE("no strategy touches a GPU's memory from the host, with offload or without") {
  engine::TrainConfig config = twenty_sgd_steps("bert");
  config.steps = 9;
  config.clip = 0.5;
  config.reproducible = GENERATE(false, true);
  config.offload = GENERATE(false, true);
  config.shards = 3;
  config.micro_batch = config.reproducible ? 0 : 5;
  const Trained alone = train_on({}, config);
  for (const auto strategy : strategies) {
    if (config.offload && !is_zero(strategy)) continue;
    CAPTURE(strategy, config.reproducible, config.offload);
    CHECK(relative_difference(train_on({strategy, 2, {}, true}, config), alone) < 1e-5);
  }
}

TEST_CASE("in mixed precision on a GPU, every strategy has the same bits, near the host's") {
  engine::TrainConfig config = twenty_sgd_steps("bert");
  config.bert.heads = 2;
  config.bert.hidden = 16;
  config.bert.feed_forward = 24;
  config.precision = engine::Precision::bf16;
  config.steps = 5;
  config.batch = 6;
  const Trained on_host = train_on({}, config);
  const double distance = relative_difference(train_on({allreduce, 1, {}, true}, config), on_host);
  CHECK(distance > 0);
  CHECK(distance < 1e-3);
  config.reproducible = true;
  config.shards = 3;
  const Trained alone = train_on({allreduce, 1, {}, true}, config);
  for (const auto strategy : strategies) {
    CAPTURE(strategy);
    CHECK((train_on({strategy, 2, {}, true}, config).weights == alone.weights));
  }
}

TEST_CASE("fp16 skips the steps that overflow, and 16 bits stay close to fp32") {
  engine::TrainConfig config = twenty_sgd_steps("mlp");
  const Trained exact = train_on({}, config);
  for (const auto precision : {engine::Precision::bf16, engine::Precision::fp16}) {
    config.precision = precision;
    const Trained rounded = train_on({zero2, 2}, config);
    CHECK(relative_difference(rounded, exact) > 1e-6);
    CHECK(relative_difference(rounded, exact) < 3e-2);
    CHECK(rounded.progress.skipped == 0);
  }
  // The gradient of a logit is about a sixteenth of the scale, and fp16 ends below 2^16.
  config.loss_scale.initial = 0x1p25;
  const checkpoint::Progress alone = train_on({}, config).progress;
  CHECK(alone.skipped >= 5);
  CHECK(alone.loss_scale == std::ldexp(1, 25 - static_cast<int>(alone.skipped)));
  CHECK(alone.updates == 20 - alone.skipped);
  for (const auto strategy : {zero3, ps})
    CHECK(train_on({strategy, 2}, config).progress.loss_scale == alone.loss_scale);
}

TEST_CASE("asynchronous servers use every sample once, with late and dead workers") {
  engine::TrainConfig config = twenty_sgd_steps("mlp");
  config.steps = 24;
  config.ps = {.async = true, .staleness = GENERATE(0U, 8U)};
  // Without momentum, and with a rate this low, the order of the steps hardly matters.
  config.optimizer = {.type = engine::OptimizerType::sgd, .lr = 1e-4};
  const Trained alone = train_on({}, config);
  const double distance =
      relative_difference(train_on({ps, 4, kill_first_and_third}, config), alone);
  config.steps = 23;
  CHECK(distance < relative_difference(train_on({}, config), alone) / 20);
}

TEST_CASE("a loss that is not finite leaves the last good checkpoint as the newest") {
  const TemporaryDirectory directory;
  // The step that spoils the weights has a finite loss, and is one that is saved.
  const float spoiler = GENERATE(1e30F, NAN);
  int passes = 0;
  const Meddler spoil = [&](comm::MemberId, const engine::Batch&, float& scale) {
    if (++passes == 12) scale = spoiler;
  };
  CHECK_THROWS_WITH(
      train_on({allreduce, 1, spoil, false, directory.path()}, twenty_sgd_steps("mlp")),
      Contains("not finite"));
  CHECK(newest_in(directory.path()).progress.step == 6);
}

}  // namespace sgang::test
