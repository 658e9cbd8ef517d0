#include "engine/train/continuation.h"

#include "engine/checkpoint/retention.h"
#include "launcher/queue/state/verdict.h"
#include "support/support.h"

namespace sgang::test {
namespace {

engine::Config described(engine::TrainConfig train, std::string owner = "") {
  engine::Config config{.train = std::move(train), .owner = std::move(owner)};
  describe_origins(config);
  describe_data(config, "64 samples", 64);
  return config;
}

checkpoint::Manifest saved_by(const engine::Config& config, uint64_t step) {
  return {.progress = {.step = step}, .settings = config.settings};
}

}  // namespace

TEST_CASE("a model's library is known by its content, but may be rebuilt under its own job") {
  const TemporaryDirectory root;
  const engine::TrainConfig train{.model = {engine::ModelKind::library, root / "model.so"},
                                  .steps = 9};
  write_file(train.model.library, "one");
  const checkpoint::Manifest manifest = saved_by(described(train, "first"), 5);
  CHECK_NOTHROW(require_continuable(described(train, "second"), "c", manifest));
  write_file(train.model.library, "two");
  engine::Config config = described(train, "second");
  CHECK_THROWS_WITH(require_continuable(config, "c", manifest),
                    Contains("the library of train.model was"));
  config.accept_changes = true;
  CHECK_NOTHROW(require_continuable(config, "c", manifest));
  CHECK_NOTHROW(require_continuable(described(train, "first"), "c", manifest));
  CHECK(changes_since(described(train, "first"), manifest).size() == 1);
}

TEST_CASE("a longer job is a change only where its rate has begun to fall toward the old end") {
  engine::TrainConfig train{
      .steps = 20, .batch = 8, .schedule = {.type = engine::ScheduleType::cosine, .warmup = 5}};
  const engine::Config first = described(train);
  train.steps = 40;
  CHECK_NOTHROW(require_continuable(described(train), "c", saved_by(first, 6)));
  CHECK_THROWS_WITH(require_continuable(described(train), "c", saved_by(first, 7)),
                    Contains("train.schedule was step 20, and is now step 40"));
  const engine::Config by_steps = described(train);
  train.steps = 0;
  train.epochs = 5;
  CHECK_NOTHROW(require_continuable(described(train), "c", saved_by(by_steps, 7)));
}

TEST_CASE("asynchronous servers are a change, and other strategies are not") {
  engine::TrainConfig train{.steps = 9};
  const checkpoint::Manifest manifest = saved_by(described(train), 5);
  train.strategy = engine::StrategyKind::ps;
  CHECK_NOTHROW(require_continuable(described(train), "c", manifest));
  train.ps.async = true;
  CHECK_THROWS_WITH(require_continuable(described(train), "c", manifest),
                    Contains("train.ps was synchronous"));
  // As an earlier release wrote it.
  CHECK_NOTHROW(
      require_continuable(described(train), "c", {.settings = {{"train.data", "64 samples"}}}));
}

TEST_CASE("a reproducible run that resumes on another kind of GPU says so") {
  const bool reproducible = GENERATE(false, true);
  const auto on = [&](const char* gpu) {
    engine::Config config = described({.steps = 9, .reproducible = reproducible});
    describe_processor(config, gpu);
    return config;
  };
  const checkpoint::Manifest manifest = saved_by(on("132 SMs"), 5);
  CHECK(changes_since(on("132 SMs"), manifest).empty());
  CHECK_NOTHROW(require_continuable(on("108 SMs"), "c", manifest));
  const std::string said = join(changes_since(on("108 SMs"), manifest), "\n");
  CHECK(Contains("on 132 SMs, and this rank has 108 SMs").match(said) == reproducible);
}

TEST_CASE("a program that exits with 0 has not succeeded while its last step is unsaved") {
  using Kind = queue::Ending::Kind;
  store::Status status;
  CHECK(queue::after_steps(status, "").kind == Kind::succeeded);
  status.step = 7;
  status.saved_step = 5;
  const queue::Ending ending = queue::after_steps(status, "the disk is full");
  CHECK(ending.kind == Kind::failed);
  CHECK_THAT(ending.reason, Contains("step 7 unsaved: the disk is full"));
  status.saved_step = 7;
  CHECK(queue::after_steps(status, "").kind == Kind::succeeded);
}

TEST_CASE("between its sweeps, retention keeps what a sweep would") {
  Random random(GENERATE(1U, 2U));
  const TemporaryDirectory root;
  const checkpoint::Directory quick(root / "quick");
  const checkpoint::Directory swept(root / "swept");
  checkpoint::Retention retention;
  const size_t keep = 16 + random.below(16);
  checkpoint::Id id{.incarnation = 1, .generation = 1};
  for (int save = 0; save < 80; ++save) {
    const bool early = id.phase != checkpoint::Phase::regular;
    id.step += early && random.below(2) == 0 ? 0 : 1;
    id.phase =
        early || random.below(3) != 0 ? checkpoint::Phase::regular : checkpoint::Phase::in_step;
    for (const checkpoint::Directory* directory : {&quick, &swept}) {
      make_directories(directory->path_of(id));
      write_file(directory->path_of(id) / "manifest.json", "");
    }
    retention.published(quick, id, keep, id.step - 1);
    swept.prune(keep, id.step - 1);
    REQUIRE(list_directory(quick.path()) == list_directory(swept.path()));
  }
}

}  // namespace sgang::test
