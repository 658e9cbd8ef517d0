#include "engine/capi/sum.h"

namespace sgang::capi {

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
  term_.clear();
  terms_left_ = mine.count;
  first_term_ = under_way_ = true;
  return mine;
}

void Sum::add(const comm::Buffer& buffer) {
  if (terms_left_ == 0) throw InputError("a buffer is added to a sum that wants no more terms");
  if (shards_ != 0) {
    if (!cuda::is_real(buffer.type) || buffer.type == comm::DataType::float64)
      throw InputError("a reproducible sum takes float32, float16 and bfloat16");
    return term_.push_back(buffer);
  }
  if (!fusion_) return;
  fusion_->add(buffer);
  if (buffer.bytes() >= options_.bucket_bytes) fusion_->flush();
  group_.communicator().poll();
}

comm::Buffer Sum::in_tree(const float* values, size_t count) const {
  return {const_cast<float*>(values), count, comm::DataType::float32,
          options_.device != nullptr ? comm::Memory::device : comm::Memory::host};
}

void Sum::transfer(const comm::Buffer& to, const comm::Buffer& from) {
  cuda::Device* const device = options_.device;
  if (device == nullptr) return comm::convert(to, from, 1);
  if (to.type == from.type) return device->copy(to.data, from.data, from.bytes(), nullptr);
  if (to.memory != from.memory) throw InputError("beside a GPU, a sum's host buffers are float32");
  device->convert(to.data, to.type, from.data, from.type, from.count, 1, nullptr);
}

void Sum::next() {
  if (terms_left_ == 0) throw InputError("a sum has been given too many terms");
  --terms_left_;
  if (shards_ == 0) return;
  size_t count = 0;
  for (const comm::Buffer& buffer : term_) count += buffer.count;
  if (std::exchange(first_term_, false)) {
    if (!tree_ || count != tree_count_) tree_.emplace(shards_, count, options_.device);
    tree_count_ = count;
    tree_->begin(group_.communicator());
  }
  if (count != tree_count_) throw InputError("the terms of a sum differ in size");
  // The tree works in the default stream.
  if (options_.device != nullptr) options_.device->synchronize(options_.stream);
  float* at = tree_->next();
  for (const comm::Buffer& buffer : term_)
    transfer(in_tree(std::exchange(at, at + buffer.count), buffer.count), buffer);
  tree_->push();
  if (options_.device != nullptr) options_.device->synchronize(nullptr);
  if (terms_left_ > 0) term_.clear();
}

void Sum::finish() {
  if (!under_way_ || terms_left_ != 0) throw InputError("a sum is finished before its last term");
  if (fusion_) fusion_->finish();
  if (shards_ != 0) {
    const float* at = tree_->finish();
    for (const comm::Buffer& buffer : term_)
      transfer(buffer, in_tree(std::exchange(at, at + buffer.count), buffer.count));
    if (options_.device != nullptr) options_.device->synchronize(nullptr);
  }
  under_way_ = false;
}

}  // namespace sgang::capi
