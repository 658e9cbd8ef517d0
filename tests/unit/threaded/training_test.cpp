// The real engine, membership and roster, with a thread for each rank.

#include <sys/socket.h>

#include <future>
#include <list>

#include "../support/support.h"
#include "comm/protocol/channel.h"
#include "comm/ucx/backend.h"
#include "engine/checkpoint/reader.h"
#include "engine/model/random.h"
#include "engine/model/threads.h"
#include "engine/train/trainer.h"
#include "engine/zoo/zoo.h"
#include "launcher/supervisor/roster.h"

namespace sgang::test {
namespace {

// 7 batches of 16 and one of 2, which leaves some ranks with no sample at all.
constexpr size_t data_size = 114;

class Noise final : public engine::Dataset {
 public:
  size_t size() const override { return data_size; }
  engine::SampleShape shape() const override { return {10, 10}; }
  std::string fingerprint() const override { return "noise"; }
  void read(std::span<const uint64_t> ids, float* inputs, int32_t* labels) const override {
    for (const uint64_t id : ids) {
      for (size_t i = 0; i < shape().size(); ++i) *inputs++ = engine::uniform(id, i);
      *labels++ = static_cast<int32_t>(id % 10);
    }
  }
};

struct Death {};

// Sees each pass of one rank, and may change its scale or throw Death.
using Meddler = std::function<void(comm::MemberId, const engine::Batch&, float& scale)>;

class Watched final : public engine::Model {
 public:
  Watched(const engine::TrainConfig& config, comm::MemberId id, const Meddler& meddle)
      : model_(engine::zoo::make_model(config, Noise().shape())), id_(id), meddle_(meddle) {}
  std::vector<engine::Unit> units() const override { return model_->units(); }
  engine::Score train(const engine::Batch& batch, float scale,
                      engine::Parameters& parameters) override {
    if (meddle_) meddle_(id_, batch, scale);
    return model_->train(batch, scale, parameters);
  }
  engine::Score evaluate(const engine::Batch& batch, engine::Parameters& parameters) override {
    return model_->evaluate(batch, parameters);
  }

 private:
  std::unique_ptr<engine::Model> model_;
  comm::MemberId id_;
  const Meddler& meddle_;
};

// The rank's weights at the end, or nothing if it died.
std::vector<float> be_rank(const engine::Config& config, std::unique_ptr<comm::Backend> backend,
                           const comm::Identity& identity, const Meddler& meddle) {
  engine::use_threads(1);
  const auto membership = comm::make_membership(std::move(backend), identity);
  const engine::Data data{std::make_unique<Noise>(), std::make_unique<Noise>()};
  Watched model(config.train, identity.id, meddle);
  const auto strategy = engine::make_strategy(config.train, model.units());
  try {
    engine::Trainer(config, data, model, *strategy, *membership).run();
  } catch (const Death&) {
    return {};
  }
  std::vector<float> weights;
  for (const checkpoint::Slice& slice : strategy->slices(0, 1)) {
    if (!slice.tensor.name.starts_with(checkpoint::weights_prefix)) continue;
    weights.insert(weights.end(), slice.values.begin(), slice.values.end());
  }
  return weights;
}

std::vector<float> train_on(int size, engine::TrainConfig train, const Meddler& meddle = {}) {
  const TemporaryDirectory directory;
  const engine::Config config{std::move(train), {.dir = directory.path(), .every_steps = 6}};
  supervisor::Roster roster;
  roster.set_quorum(size);
  std::vector<std::unique_ptr<comm::Backend>> backends;
  for (int rank = 0; rank < size; ++rank)
    backends.push_back(comm::make_ucx_backend({rank % 2 == 1}));
  std::vector<std::future<std::vector<float>>> ranks;
  std::map<comm::MemberId, protocol::Channel> channels;
  for (comm::MemberId id = 1; id <= backends.size(); ++id) {
    std::array<int, 2> ends{};
    REQUIRE(::socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) == 0);
    channels[id] = protocol::Channel(Fd(ends[0]));
    roster.add(id, std::to_string(id));
    ranks.push_back(std::async(std::launch::async, be_rank, config, std::move(backends[id - 1]),
                               comm::Identity{.id = id, .agent = ends[1]}, meddle));
  }

  while (!channels.empty()) {
    std::vector<pollfd> fds;
    for (const auto& [id, channel] : channels) fds.push_back(channel.interest());
    ::poll(fds.data(), fds.size(), -1);
    for (auto& [id, channel] : channels) {
      for (const protocol::Message& message : channel.pump()) {
        if (const auto* ready = std::get_if<protocol::Ready>(&message))
          roster.ready(id, ready->address, ready->cause);
        if (std::holds_alternative<protocol::Joined>(message)) roster.set_quorum(1);
      }
      if (!channel.open()) roster.lose(id, "it has gone");
    }
    for (const auto& [to, message] : roster.take_letters()) channels[to].send(*message);
    std::erase_if(channels, [](const auto& entry) { return !entry.second.open(); });
  }

  std::vector<float> weights;
  for (auto& rank : ranks) {
    const std::vector<float> own = rank.get();
    if (weights.empty()) weights = own;
    REQUIRE((own.empty() || own == weights));
  }
  REQUIRE(!weights.empty());
  REQUIRE(checkpoint::Directory(directory.path()).committed().back().id.step == config.train.steps);
  return weights;
}

double relative_difference(const std::vector<float>& values, const std::vector<float>& wanted) {
  double worst = 0;
  double largest = 0;
  for (size_t i = 0; i < wanted.size(); ++i) {
    worst = std::max<double>(worst, std::abs(values.at(i) - wanted[i]));
    largest = std::max<double>(largest, std::abs(wanted[i]));
  }
  return worst / largest;
}

engine::TrainConfig twenty_sgd_steps(const char* model) {
  return {.model = model,
          .steps = 20,
          .batch = 16,
          .optimizer = {.type = "sgd", .lr = 0.02, .momentum = 0.9}};
}

}  // namespace

TEST_CASE("N ranks match one after 20 SGD steps, unless a rank's gradient is dropped") {
  const engine::TrainConfig config = twenty_sgd_steps(GENERATE("mlp", "cnn"));
  const std::vector<float> alone = train_on(1, config);
  for (const int size : {2, 3, 4}) {
    CAPTURE(config.model, size);
    CHECK(relative_difference(train_on(size, config), alone) < 1e-5);
  }
  const Meddler drop = [](comm::MemberId id, const engine::Batch&, float& scale) {
    if (id == 3) scale = 0;
  };
  CHECK(relative_difference(train_on(3, config, drop), alone) > 1e-3);
}

TEST_CASE("a reproducible run has the same bits on any number of ranks, through deaths") {
  engine::TrainConfig config = twenty_sgd_steps(GENERATE("mlp", "cnn"));
  config.reproducible = true;
  config.optimizer = {};
  const std::vector<float> alone = train_on(1, config);
  CHECK(train_on(3, config) == alone);
  const Meddler die = [](comm::MemberId id, const engine::Batch& batch, float&) {
    if ((id == 1 && batch.epoch == 1) || (id == 3 && batch.epoch == 2)) throw Death();
  };
  CHECK(train_on(4, config, die) == alone);
}

}  // namespace sgang::test
