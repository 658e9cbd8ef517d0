#pragma once

// The real engine, membership and roster, with a thread for each rank.

#include <sys/socket.h>

#include <future>

#include "../../gpu/solo.h"
#include "../support/support.h"
#include "comm/core/staging.h"
#include "comm/protocol/channel.h"
#include "comm/ucx/backend.h"
#include "engine/checkpoint/reader.h"
#include "engine/cpu/threads.h"
#include "engine/train/trainer.h"
#include "fenced_gpu.h"
#include "launcher/supervisor/core/roster.h"

namespace sgang::test {

// 7 batches of 16 and one of 2, which leaves some ranks with no sample at all.
class Noise final : public engine::Dataset {
 public:
  static constexpr size_t samples = 114;
  static constexpr size_t words = 43;

  explicit Noise(bool text) : text_(text) {}
  size_t size() const override { return samples; }
  engine::SampleShape shape() const override {
    return text_ ? engine::SampleShape{.tokens = 9} : engine::SampleShape{10, 10};
  }
  std::string fingerprint() const override { return "noise"; }
  void read(std::span<const uint64_t> ids, float* inputs, int32_t* labels) const override {
    for (size_t i = 0; i < ids.size(); ++i)
      make_up_sample(ids[i], shape(), words, inputs + i * shape().size(),
                     labels + i * shape().labels());
  }

 private:
  bool text_;
};

struct Death {};

// Sees each pass of one rank, and may change its scale or throw Death.
using Meddler = std::function<void(comm::MemberId, const engine::Batch&, float& scale)>;

class Watched final : public engine::Model {
 public:
  Watched(std::unique_ptr<engine::Model> model, comm::MemberId id, const Meddler& meddle)
      : model_(std::move(model)), id_(id), meddle_(meddle) {}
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

// Members are numbered from 1, workers first.
struct Ranks {
  engine::StrategyKind strategy = engine::StrategyKind::allreduce;
  int workers = 1;
  Meddler meddle;
  bool gpus = false;
  fs::path directory;            // of checkpoints, if they are to be kept
  size_t addresses_at_once = 0;  // so the ranks fetch all but rank 0's
  int hosts = 1;                 // which the ranks take turns at

  int servers() const { return strategy == engine::StrategyKind::ps ? 2 : 0; }
};

// Its weights at the end, if it has lived and has them all on the host.
inline std::vector<float> be_rank(const engine::Config& config, const Ranks& ranks,
                                  std::unique_ptr<comm::Backend> backend,
                                  const comm::Identity& identity, std::atomic<bool>& finished) {
  engine::use_threads(1);
  const auto host = engine::make_host_compute();
  FencedGpu gpu;
  const bool on_gpu = ranks.gpus && std::cmp_less_equal(identity.id, ranks.workers);
  cuda::Compute& compute = on_gpu ? gpu : *host;
  const auto membership = comm::make_membership(
      on_gpu ? comm::with_staging(std::move(backend), gpu) : std::move(backend), identity);
  const bool text = config.train.model.kind == engine::ModelKind::bert;
  const engine::Data data{std::make_unique<Noise>(text), std::make_unique<Noise>(text)};
  const auto zoo =
      engine::zoo::open(compute, config.train, data.train->shape(), numbered_words(Noise::words));
  Watched model(engine::zoo::make_model(*zoo, config.train), identity.id, ranks.meddle);
  const auto strategy = engine::make_strategy(config.train, model.units(), {compute, *host});
  try {
    engine::Trainer(config, data, model, *strategy, *membership).run();
  } catch (const Death&) {
    return {};
  }
  finished = true;
  if (on_gpu || !strategy->replicated()) return {};
  const engine::Portion& portion = strategy->portion();
  return {portion.weights(0), portion.weights(0) + portion.size()};
}

inline void supervise(supervisor::Roster& roster,
                      std::map<comm::MemberId, protocol::Channel>& channels,
                      const std::atomic<bool>& finished) {
  while (!channels.empty()) {
    std::vector<pollfd> fds;
    for (const auto& [id, channel] : channels) fds.push_back(channel.interest());
    ::poll(fds.data(), fds.size(), -1);
    for (auto& [id, channel] : channels) {
      for (const protocol::Message& message : channel.pump()) {
        if (const auto* ready = std::get_if<protocol::Ready>(&message)) roster.ready(id, *ready);
        if (const auto* fetch = std::get_if<protocol::Fetch>(&message)) roster.fetch(id, *fetch);
        if (std::holds_alternative<protocol::Joined>(message)) roster.set_quorum({});
      }
      if (finished) roster.close();
      if (!channel.open()) roster.lose(id, "it has gone");
    }
    for (const auto& [to, slot, message] : roster.take_messages()) channels[to].send(*message);
    std::erase_if(channels, [](const auto& entry) { return !entry.second.open(); });
  }
}

struct Trained {
  std::vector<float> weights;
  checkpoint::Progress progress;
};

inline Trained newest_in(const fs::path& directory) {
  const fs::path path = checkpoint::Directory(directory).committed().back().path;
  const checkpoint::Manifest manifest = checkpoint::read_manifest(path);
  Trained trained{{}, manifest.progress};
  for (const checkpoint::Tensor& tensor : manifest.tensors) {
    if (!tensor.name.starts_with(checkpoint::weights_prefix)) continue;
    std::vector<float> values(tensor.count());
    checkpoint::read_tensors(path, manifest, {{{tensor, 0, values}}});
    trained.weights.insert(trained.weights.end(), values.begin(), values.end());
  }
  return trained;
}

// What is in the last checkpoint.
inline Trained train_on(const Ranks& ranks, engine::TrainConfig train) {
  const TemporaryDirectory temporary;
  const fs::path directory = ranks.directory.empty() ? temporary.path() : ranks.directory;
  train.strategy = ranks.strategy;
  const engine::Config config{std::move(train), {.dir = directory, .every_steps = 6}};
  const int size = ranks.workers + ranks.servers();
  supervisor::Roster roster({{"worker", ranks.workers}, {"ps", ranks.servers()}}, 0,
                            ranks.addresses_at_once);
  roster.set_quorum({static_cast<size_t>(size)});
  std::vector<std::unique_ptr<comm::Backend>> backends;
  for (int rank = 0; rank < size; ++rank)
    backends.push_back(comm::make_ucx_backend(
        {.background_progress = rank % 2 == 1, .host = std::to_string(rank % ranks.hosts)}));
  std::atomic<bool> finished = false;
  std::vector<std::future<std::vector<float>>> threads;
  std::map<comm::MemberId, protocol::Channel> channels;
  for (int rank = 0; rank < size; ++rank) {
    const comm::MemberId id = rank + 1;
    std::array<int, 2> ends{};
    REQUIRE(::socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) == 0);
    channels[id] = protocol::Channel(Fd(ends[0]));
    roster.add(id, rank);
    threads.push_back(std::async(std::launch::async, be_rank, config, ranks,
                                 std::move(backends[rank]),
                                 comm::Identity{.id = id, .agent = ends[1]}, std::ref(finished)));
  }
  supervise(roster, channels, finished);

  std::vector<float> replica;
  for (auto& thread : threads) {
    const std::vector<float> own = thread.get();
    if (replica.empty()) replica = own;
    REQUIRE((own.empty() || own == replica));
  }
  Trained trained = newest_in(directory);
  REQUIRE(trained.progress.step == config.train.steps);
  return trained;
}

}  // namespace sgang::test
