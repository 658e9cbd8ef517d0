// The two forms of `strategy: allreduce`.

#include <algorithm>

#include "comm/core/fusion.h"
#include "comm/core/tree_sum.h"
#include "engine/strategy/strategy.h"
#include "engine/strategy/sums.h"

namespace sgang::engine {
namespace {

class Replicated : public Strategy {
 public:
  Replicated(const TrainConfig& train, const std::vector<Unit>& units, cuda::Compute& on)
      : Strategy(train, units, on, on) {}

  bool replicated() const final { return true; }

  std::vector<checkpoint::Slice> own_slices() const final {
    std::vector<checkpoint::Slice> all = portion().slices();
    size_t total = 0;
    for (const checkpoint::Slice& slice : all) total += slice.values.size();
    const Share mine = own_share(total);
    std::vector<checkpoint::Slice> own;
    size_t start = 0;
    for (auto& [tensor, zero, values] : all) {
      const size_t first = std::max(start, mine.first);
      const size_t end = std::min(start + values.size(), mine.first + mine.count);
      if (first < end)
        own.push_back(
            {std::move(tensor), first - start, values.subspan(first - start, end - first)});
      start += values.size();
    }
    return own;
  }

 private:
  bool arrange() final {
    if (portion().size() > 0) return true;
    portion().assign({{0, layout().size()}});
    return false;
  }
  const float* weights_of(size_t unit) final {
    return portion().weights(0) + layout().unit_place(unit).first;
  }
};

// The units lie side by side already, so nothing is packed but to be compressed.
comm::Fusion::Options fusion_for(Compression compression, cuda::Device* device) {
  comm::Fusion::Options options{.bucket_bytes = 0, .device = device};
  if (compression == Compression::fp16) options.compression = comm::DataType::float16;
  if (compression == Compression::bf16) options.compression = comm::DataType::bfloat16;
  return options;
}

// Gradients start to travel as soon as the last backward pass has left their unit.
class Overlapped final : public Replicated {
 public:
  using Replicated::Replicated;

 private:
  // Smaller units wait for their neighbours: a message of their own would be all latency.
  static constexpr size_t least_bucket = 4096;

  std::vector<Share> plan(size_t samples) override {
    fusion_.begin(communicator());
    unsent_ = layout().size();
    std::vector<Share> passes = cut_into_passes(own_share(samples), config().micro_batch);
    gradients_.begin(passes.size());
    // With no samples, a rank still takes part, with zeros in the same buckets.
    for (size_t unit = layout().unit_count(); passes.empty() && unit-- > 0;) send(unit);
    return passes;
  }

  float* gradients_of(size_t unit) override { return gradients_.room_for(unit); }
  void take_gradient(size_t unit) override {
    if (gradients_.add(unit)) send(unit);
  }

  // Then its gradient is the sum already, and the update is queued without a wait for the GPU.
  bool alone_on_gpu() const {
    return compute().device() != nullptr && communicator().size() == 1 &&
           config().compression == Compression::none;
  }

  void send(size_t unit) {
    if (alone_on_gpu()) return;
    const size_t first = layout().unit_place(unit).first;
    if (const size_t count = unsent_ - first; count >= least_bucket || (unit == 0 && count > 0)) {
      fusion_.add(buffer(gradients_.sum() + first, count));
      fusion_.flush();
      unsent_ = first;
    }
    communicator().poll();
  }

  void finish_reducing() override {
    if (!alone_on_gpu()) fusion_.finish();
  }
  Portion::Gradients reduced() const override { return {gradients_.sum(), true}; }

  Accumulator gradients_{layout(), compute()};
  comm::Fusion fusion_{fusion_for(config().compression, compute().device())};
  size_t unsent_ = 0;
};

// One pass for each of a fixed number of shards of the batch, summed in a fixed tree.
class Reproducible final : public Replicated {
 public:
  using Replicated::Replicated;

 private:
  std::vector<Share> plan(size_t samples) override {
    const auto [first, count] = tree_.begin(communicator());
    std::vector<Share> passes;
    for (size_t shard = first; shard < first + count; ++shard) {
      if (const Share part = share_of(samples, config().shards, shard); part.count > 0) {
        passes.push_back(part);
      }
    }
    empty_shards_ = count - passes.size();
    return passes;
  }

  float* next_leaf() { return static_cast<float*>(tree_.next().data); }
  float* gradients_of(size_t unit) override {
    return next_leaf() + layout().unit_place(unit).first;
  }
  void take_gradient(size_t unit) override {
    if (unit == 0) tree_.push();
  }

  void finish_reducing() override {
    // Empty shards are always the last.
    for (size_t i = 0; i < empty_shards_; ++i) {
      compute().run(cuda::Zero{layout().size(), next_leaf()});
      tree_.push();
    }
    sum_ = static_cast<const float*>(tree_.finish().data);
  }
  Portion::Gradients reduced() const override { return {sum_, true}; }

  comm::TreeSum tree_{config().shards, layout().size(), compute().device()};
  size_t empty_shards_ = 0;
  const float* sum_ = nullptr;
};

}  // namespace

std::unique_ptr<Strategy> make_allreduce(const TrainConfig& config, const std::vector<Unit>& units,
                                         cuda::Compute& compute) {
  if (config.reproducible) return std::make_unique<Reproducible>(config, units, compute);
  return std::make_unique<Overlapped>(config, units, compute);
}

}  // namespace sgang::engine
