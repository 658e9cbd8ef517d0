#include "comm/core/fusion.h"

#include <cstring>

#include "base/memory.h"

namespace sgang::comm {

void Fusion::begin(Communicator& communicator) {
  communicator_ = &communicator;
  used_ = 0;
}

Fusion::Bucket& Fusion::next_bucket() {
  flush();
  if (used_ == buckets_.size()) buckets_.emplace_back();
  Bucket& bucket = buckets_[used_++];
  bucket.tensors.clear();
  bucket.ticket.reset();
  return bucket;
}

void Fusion::transfer(const Buffer& to, const Buffer& from, double scale) const {
  const bool as_is = to.type == from.type && (scale == 1 || !cuda::is_real(from.type));
  if (from.count == 0 || (as_is && to.data == from.data)) return;
  if (from.memory == Memory::host) {
    as_is ? void(std::memcpy(to.data, from.data, from.bytes())) : convert(to, from, scale);
  } else if (as_is) {
    options_.device->copy(to.data, from.data, from.bytes(), options_.stream);
  } else {
    options_.device->convert(to.data, to.type, from.data, from.type, from.count, scale,
                             options_.stream);
  }
}

void Fusion::add(const Buffer& tensor) {
  if (tensor.memory == Memory::device && options_.device == nullptr) {
    throw Error("a tensor is on a device, and the fusion was given none");
  }
  const bool wide = tensor.type == DataType::float32 || tensor.type == DataType::float64;
  const DataType type = wide ? options_.compression.value_or(tensor.type) : tensor.type;
  const size_t bytes = tensor.count * size_of(type);
  // Copying it would cost more than an operation of its own.
  if (type == tensor.type && bytes >= options_.bucket_bytes / 4) {
    transfer(tensor, tensor, options_.scale);
    next_bucket().packed = tensor;
    return flush();
  }

  const Bucket* const last = used_ > 0 ? &buckets_[used_ - 1] : nullptr;
  if (last == nullptr || last->ticket || last->packed.type != type ||
      last->packed.memory != tensor.memory ||
      last->packed.bytes() + bytes > options_.bucket_bytes) {
    Bucket& bucket = next_bucket();
    const size_t capacity = std::max(bytes, options_.bucket_bytes);
    if (!bucket.storage || bucket.capacity < capacity || bucket.storage_memory != tensor.memory) {
      bucket.storage =
          allocate(tensor.memory == Memory::device ? options_.device : nullptr, capacity);
      bucket.capacity = capacity;
      bucket.storage_memory = tensor.memory;
    }
    bucket.packed = {bucket.storage.get(), 0, type, tensor.memory};
  }
  Bucket& bucket = buckets_[used_ - 1];
  transfer(bucket.packed.part(bucket.packed.count, tensor.count), tensor, options_.scale);
  bucket.packed.count += tensor.count;
  bucket.tensors.push_back(tensor);
}

void Fusion::flush() {
  if (used_ == 0 || buckets_[used_ - 1].ticket) return;
  Bucket& bucket = buckets_[used_ - 1];
  bucket.ticket = communicator_->start(
      {.verb = Verb::allreduce, .buffer = bucket.packed, .stream = options_.stream});
}

void Fusion::finish() {
  flush();
  for (size_t i = 0; i < used_; ++i) {
    const Bucket& bucket = buckets_[i];
    communicator_->wait(*bucket.ticket);
    size_t first = 0;
    for (const Buffer& tensor : bucket.tensors) {
      transfer(tensor, bucket.packed.part(std::exchange(first, first + tensor.count), tensor.count),
               1);
    }
  }
  if (options_.device != nullptr) options_.device->synchronize(options_.stream);
  used_ = 0;
}

}  // namespace sgang::comm
