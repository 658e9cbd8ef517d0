// The two forms of `strategy: allreduce`.

#include <algorithm>

#include "comm/core/fusion.h"
#include "comm/core/tree_sum.h"
#include "engine/strategy/replicated.h"

namespace sgang::engine {
namespace {

// The units lie side by side already, so nothing is packed but to be compressed.
comm::Fusion::Options fusion_for(const std::string& compression) {
  if (compression == "none") return {.bucket_bytes = 0};
  return {
      .bucket_bytes = 0,
      .compression = compression == "fp16" ? comm::DataType::float16 : comm::DataType::bfloat16};
}

// One pass a step. Gradients start to travel as soon as the backward pass has left their unit.
class Overlapped final : public Replicated {
 public:
  Overlapped(const TrainConfig& config, const std::vector<Unit>& units)
      : Replicated(config, units), fusion_(fusion_for(config.compression)) {}

  std::vector<Share> begin(comm::Communicator& communicator, size_t samples) override {
    communicator_ = &communicator;
    fusion_.begin(communicator);
    unsent_ = layout().size();
    const Share mine = share_of(samples, communicator.size(), communicator.rank());
    if (mine.count > 0) return {mine};
    // With no samples, a rank still takes part, with zeros in the same buckets.
    std::ranges::fill(gradients_.span(), 0.0F);
    for (size_t unit = layout().unit_count(); unit-- > 0;) gradient_ready(unit);
    return {};
  }

  void gradient_ready(size_t unit) override {
    const size_t first = layout().unit_place(unit).first;
    if (const size_t count = unsent_ - first; count >= least_bucket || (unit == 0 && count > 0)) {
      fusion_.add(comm::Buffer::of(gradients_.span().subspan(first, count)));
      fusion_.flush();
      unsent_ = first;
    }
    communicator_->poll();
  }

  void reduce() override { fusion_.finish(); }
  void commit(uint64_t update) override { apply(update, gradients_.data()); }

 private:
  // Smaller units wait for their neighbours: a message of their own would be all latency.
  static constexpr size_t least_bucket = 4096;

  float* gradients() override { return gradients_.data(); }

  Floats gradients_{layout().size()};
  comm::Communicator* communicator_ = nullptr;
  comm::Fusion fusion_;
  size_t unsent_ = 0;
};

// One pass for each of a fixed number of shards of the batch, summed in a fixed tree.
class Reproducible final : public Replicated {
 public:
  Reproducible(const TrainConfig& config, const std::vector<Unit>& units)
      : Replicated(config, units), shards_(config.shards), tree_(shards_, layout().size()) {}

  std::vector<Share> begin(comm::Communicator& communicator, size_t samples) override {
    const auto [first, count] = tree_.begin(communicator);
    std::vector<Share> passes;
    for (size_t shard = first; shard < first + count; ++shard) {
      if (const Share part = share_of(samples, shards_, shard); part.count > 0) {
        passes.push_back(part);
      }
    }
    empty_shards_ = count - passes.size();
    return passes;
  }

  void gradient_ready(size_t unit) override {
    if (unit == 0) tree_.push();
  }

  void reduce() override {
    // Empty shards are always the last.
    for (size_t i = 0; i < empty_shards_; ++i) {
      std::fill_n(tree_.next(), layout().size(), 0.0F);
      tree_.push();
    }
    sum_ = tree_.finish();
  }
  void commit(uint64_t update) override { apply(update, sum_); }

 private:
  float* gradients() override { return tree_.next(); }

  size_t shards_;
  comm::TreeSum tree_;
  size_t empty_shards_ = 0;
  const float* sum_ = nullptr;
};

}  // namespace

std::unique_ptr<Strategy> make_strategy(const TrainConfig& config, const std::vector<Unit>& units) {
  if (config.strategy != "allreduce") {
    throw InputError("there is no strategy named {}", config.strategy);
  }
  if (config.reproducible) return std::make_unique<Reproducible>(config, units);
  return std::make_unique<Overlapped>(config, units);
}

}  // namespace sgang::engine
