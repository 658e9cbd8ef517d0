#include "engine/capi/sum.h"

namespace sgang::capi {
namespace {

constexpr std::array tree_types{comm::DataType::float32, comm::DataType::float64};

size_t tree_of(const comm::Buffer& buffer) { return buffer.type == tree_types[1] ? 1 : 0; }

}  // namespace

Sum::Sum(Group& group, uint32_t shards, comm::Fusion::Options options)
    : group_(group), shards_(shards), options_(options) {
  if (shards != 0 && (options.compression || options.scale != 1))
    throw InputError("a sum of shards is neither scaled nor compressed");
}

Share Sum::begin() {
  comm::Communicator& communicator = group_.communicator();
  const auto size = static_cast<size_t>(communicator.size());
  if (shards_ != 0 && size > shards_)
    throw InputError("{} ranks are more than the {} shards", size, shards_);
  // Alone, a plain sum touches nothing, so it needs no CUDA of ours.
  const bool idle = size == 1 && shards_ == 0 && options_.scale == 1;
  if (!idle && group_.gpu() >= 0 && options_.device == nullptr) options_.device = &group_.device();
  if (!idle && shards_ == 0 && !fusion_) fusion_.emplace(options_);
  if (fusion_) fusion_->begin(communicator);

  const Share mine = share_of(shards_ != 0 ? shards_ : size, size, communicator.rank());
  const uint64_t generation = communicator.generation().number;
  if (std::exchange(generation_, generation) != generation) tree_failure_ = nullptr;
  term_.clear();
  terms_left_ = mine.count;
  first_term_ = under_way_ = true;
  return mine;
}

bool Sum::can_go_on() const {
  return !tree_failure_ && group_.communicator().generation().number == generation_;
}

void Sum::require_can_go_on() const {
  if (can_go_on()) return;
  if (tree_failure_) std::rethrow_exception(tree_failure_);
  throw comm::Broken(std::nullopt, "the generation in which the sum began has ended");
}

void Sum::add(const comm::Buffer& buffer) {
  if (terms_left_ == 0) throw InputError("a buffer is added to a sum that wants no more terms");
  require_can_go_on();
  if (shards_ != 0) {
    if (!cuda::is_real(buffer.type)) throw InputError("a reproducible sum takes only reals");
    if (options_.device != nullptr && buffer.memory == comm::Memory::host &&
        buffer.type != tree_types[tree_of(buffer)])
      throw InputError("beside a GPU, a sum's host buffers are float32 or float64");
    return term_.push_back(buffer);
  }
  if (!fusion_) return;
  fusion_->add(buffer);
  if (buffer.bytes() >= options_.bucket_bytes) fusion_->flush();
  group_.communicator().poll();
}

void Sum::transfer(const comm::Buffer& to, const comm::Buffer& from) const {
  cuda::Device* const device = options_.device;
  if (device == nullptr) return comm::convert(to, from, 1);
  if (to.type == from.type) return device->copy(to.data, from.data, from.bytes(), nullptr);
  device->convert(to.data, to.type, from.data, from.type, from.count, 1, nullptr);
}

void Sum::next() {
  if (terms_left_ == 0) throw InputError("a sum has been given too many terms");
  if (shards_ != 0 && can_go_on()) push_term();
  if (--terms_left_ > 0) term_.clear();
}

void Sum::push_term() {
  std::array<size_t, 2> counts{};
  for (const comm::Buffer& buffer : term_) counts[tree_of(buffer)] += buffer.count;
  for (size_t i = 0; i < trees_.size(); ++i) {
    std::optional<comm::TreeSum>& tree = trees_[i];
    if (counts[i] != (tree ? tree->count() : 0)) {
      if (!first_term_) throw InputError("the terms of a sum differ in size");
      tree.reset();
      if (counts[i] > 0) tree.emplace(shards_, counts[i], options_.device, tree_types[i]);
    }
    if (tree && first_term_) tree->begin(group_.communicator());
  }
  // The trees work in the default stream.
  if (options_.device != nullptr) options_.device->synchronize(options_.stream);
  std::array<size_t, 2> used{};
  for (const comm::Buffer& buffer : term_) {
    if (buffer.count == 0) continue;
    const size_t i = tree_of(buffer);
    transfer(trees_[i]->next().part(used[i], buffer.count), buffer);
    used[i] += buffer.count;
  }
  for (std::optional<comm::TreeSum>& tree : trees_) {
    if (tree) tree->push();
  }
  first_term_ = false;
  if (options_.device != nullptr) options_.device->synchronize(nullptr);
}

void Sum::require_complete() const {
  if (!under_way_ || terms_left_ != 0) throw InputError("a sum is finished before its last term");
  require_can_go_on();
}

void Sum::finish() {
  require_complete();
  if (fusion_) fusion_->finish();
  if (shards_ != 0) finish_trees();
  under_way_ = false;
}

void Sum::finish_trees() {
  std::array<comm::Buffer, 2> sums;
  try {
    for (size_t i = 0; i < trees_.size(); ++i) {
      if (trees_[i]) sums[i] = trees_[i]->finish();
    }
  } catch (...) {
    tree_failure_ = std::current_exception();
    throw;
  }
  std::array<size_t, 2> used{};
  for (const comm::Buffer& buffer : term_) {
    if (buffer.count == 0) continue;
    const size_t i = tree_of(buffer);
    transfer(buffer, sums[i].part(used[i], buffer.count));
    used[i] += buffer.count;
  }
  if (options_.device != nullptr) options_.device->synchronize(nullptr);
}

}  // namespace sgang::capi
