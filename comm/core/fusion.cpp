#include "comm/core/fusion.h"

#include <cstring>

#include "base/memory.h"

namespace sgang::comm {

template <typename Work>
void Fusion::unless_failed(const Work& work) {
  if (failure_) std::rethrow_exception(failure_);
  try {
    work();
  } catch (...) {
    failure_ = std::current_exception();
    throw;
  }
}

void Fusion::begin(Communicator& communicator) {
  const uint64_t generation = communicator.generation().number;
  if (std::exchange(generation_, generation) != generation) started_ = 0;
  communicator_ = &communicator;
  filling_ = false;
  failure_ = nullptr;
  try {
    for (size_t i = 0; i < started_; ++i) communicator.wait(buckets_[i].ticket);
    started_ = 0;
  } catch (...) {
    failure_ = std::current_exception();
  }
}

Fusion::Bucket& Fusion::current() {
  if (started_ == buckets_.size()) buckets_.emplace_back();
  return buckets_[started_];
}

void Fusion::start(const Buffer& packed) {
  Bucket& bucket = current();
  bucket.ticket =
      communicator_->start({.verb = Verb::allreduce, .buffer = packed, .stream = options_.stream});
  ++started_;
}

void Fusion::start_filled() {
  if (std::exchange(filling_, false)) start(current().packed);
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

void Fusion::pack(const Buffer& tensor, DataType type) {
  const size_t bytes = tensor.count * size_of(type);
  const Buffer& last = current().packed;
  if (last.type != type || last.memory != tensor.memory ||
      last.bytes() + bytes > options_.bucket_bytes) {
    start_filled();
  }
  Bucket& bucket = current();
  if (!filling_) {
    const size_t capacity = std::max(bytes, options_.bucket_bytes);
    if (!bucket.storage || bucket.capacity < capacity || bucket.storage_memory != tensor.memory) {
      bucket.storage =
          allocate(tensor.memory == Memory::device ? options_.device : nullptr, capacity);
      bucket.capacity = capacity;
      bucket.storage_memory = tensor.memory;
    }
    bucket.packed = {bucket.storage.get(), 0, type, tensor.memory};
    bucket.tensors.clear();
    filling_ = true;
  }
  transfer(bucket.packed.part(bucket.packed.count, tensor.count), tensor, options_.scale);
  bucket.packed.count += tensor.count;
  bucket.tensors.push_back(tensor);
}

void Fusion::add(const Buffer& tensor) {
  unless_failed([&] {
    if (tensor.memory == Memory::device && options_.device == nullptr) {
      throw Error("a tensor is on a device, and the fusion was given none");
    }
    const bool wide = tensor.type == DataType::float32 || tensor.type == DataType::float64;
    const DataType type = wide ? options_.compression.value_or(tensor.type) : tensor.type;
    if (type != tensor.type || tensor.bytes() < options_.bucket_bytes / 4)
      return pack(tensor, type);
    // Copying it would cost more than an operation of its own.
    start_filled();
    transfer(tensor, tensor, options_.scale);
    current().tensors.clear();
    start(tensor);
  });
}

void Fusion::flush() {
  unless_failed([this] { start_filled(); });
}

void Fusion::finish() {
  unless_failed([this] {
    start_filled();
    for (size_t i = 0; i < started_; ++i) {
      const Bucket& bucket = buckets_[i];
      communicator_->wait(bucket.ticket);
      size_t first = 0;
      for (const Buffer& tensor : bucket.tensors) {
        transfer(tensor, bucket.packed.part(first, tensor.count), 1);
        first += tensor.count;
      }
    }
    if (options_.device != nullptr) options_.device->synchronize(options_.stream);
    started_ = 0;
  });
}

}  // namespace sgang::comm
