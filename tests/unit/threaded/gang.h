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
  int replacements = 0;          // for the first ranks to die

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

// The supervisor's and the agents' part.
class ThreadedJob {
 public:
  ThreadedJob(const Ranks& ranks, const engine::Config& config)
      : ranks_(ranks),
        config_(config),
        roster_({{"worker", ranks.workers}, {"ps", ranks.servers()}}, 0, ranks.addresses_at_once) {
    const int size = ranks.workers + ranks.servers();
    roster_.set_quorum({static_cast<size_t>(size)});
    // Before any thread starts, since UCX's back end changes the environment.
    for (int i = 0; i < size + ranks.replacements; ++i) {
      backends_.push_back(comm::make_ucx_backend(
          {.background_progress = i % 2 == 1, .host = std::to_string(i % ranks.hosts)}));
    }
    for (int slot = 0; slot < size; ++slot) start(slot);
  }

  // Returns what be_rank() did for each member, and throws what it threw.
  std::vector<std::vector<float>> run() {
    while (!agents_.empty()) {
      std::vector<pollfd> fds;
      for (const auto& [id, agent] : agents_) fds.push_back(agent.channel.interest());
      ::poll(fds.data(), fds.size(), -1);
      for (auto& [id, agent] : agents_) {
        for (const protocol::Message& message : agent.channel.pump()) hear(id, message);
        if (finished_) roster_.close();
        if (!agent.channel.open()) lose(id, agent.slot);
      }
      std::erase_if(agents_, [](const auto& entry) { return !entry.second.channel.open(); });
      for (const auto& [to, slot, message] : roster_.take_messages()) tell(to, *message);
    }
    std::vector<std::vector<float>> results;
    for (auto& thread : threads_) results.push_back(thread.get());
    return results;
  }

  // How often the ranks have read a checkpoint.
  int resumes() const { return resumes_; }

 private:
  struct Agent {
    int slot = 0;
    protocol::Channel channel;
  };

  void start(int slot) {
    const comm::MemberId id = threads_.size() + 1;
    std::array<int, 2> ends{};
    REQUIRE(::socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) == 0);
    agents_[id] = {slot, protocol::Channel(Fd(ends[0]))};
    roster_.add(id, slot);
    threads_.push_back(std::async(std::launch::async, be_rank, config_, ranks_,
                                  std::move(backends_[id - 1]),
                                  comm::Identity{.id = id, .agent = ends[1]}, std::ref(finished_)));
  }

  void lose(comm::MemberId id, int slot) {
    const bool replace = !finished_ && threads_.size() < backends_.size();
    if (replace && slot == 0) roster_.set_quorum({.rank_zero = true});
    roster_.lose(id, "it has gone");
    if (replace) start(slot);
    if (!replace && slot == 0) roster_.set_quorum({});
  }

  void hear(comm::MemberId id, const protocol::Message& message) {
    std::visit(protocol::Overloaded{
                   [&](const protocol::Ready& ready) { roster_.ready(id, ready); },
                   [&](const protocol::Fetch& fetch) { roster_.fetch(id, fetch); },
                   [&](const protocol::Joined&) {
                     if (!std::exchange(formed_, true)) roster_.set_quorum({});
                   },
                   [&](const protocol::Saved& saved) { saved_ = saved; },
                   [&](const protocol::Resumed& resumed) {
                     saved_.step = resumed.step;
                     ++resumes_;
                   },
                   [](const auto&) {},
               },
               message);
  }

  void tell(comm::MemberId to, const protocol::Message& message) {
    const auto agent = agents_.find(to);
    if (agent == agents_.end()) return;
    if (std::holds_alternative<protocol::Issue>(message)) agent->second.channel.send(saved_);
    agent->second.channel.send(message);
  }

  const Ranks& ranks_;
  const engine::Config& config_;
  supervisor::Roster roster_;
  std::vector<std::unique_ptr<comm::Backend>> backends_;  // by member
  std::atomic<bool> finished_ = false;
  std::vector<std::future<std::vector<float>>> threads_;
  std::map<comm::MemberId, Agent> agents_;
  bool formed_ = false;
  protocol::Saved saved_;
  int resumes_ = 0;
};

struct Trained {
  std::vector<float> weights;
  checkpoint::Progress progress;
  int resumes = 0;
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
  ThreadedJob job(ranks, config);
  std::vector<float> replica;
  for (const std::vector<float>& own : job.run()) {
    if (replica.empty()) replica = own;
    REQUIRE((own.empty() || own == replica));
  }
  Trained trained = newest_in(directory);
  REQUIRE(trained.progress.step == config.train.steps);
  trained.resumes = job.resumes();
  return trained;
}

}  // namespace sgang::test
