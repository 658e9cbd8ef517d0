#pragma once

#include <cstdlib>
#include <cstring>

#include "comm/core/buffer.h"
#include "cuda/api/checksum.h"
#include "cuda/api/device.h"

namespace sgang::test {

// Stands in for a GPU. Its memory is the host's, and its work is done as it is queued.
class HostDevice : public cuda::Device {
 public:
  std::string name() const override { return "the host"; }
  void activate() override {}
  cuda::Memory allocate(size_t bytes) override { return {std::malloc(bytes + 1), std::free}; }
  cuda::Memory allocate_pinned(size_t bytes) override { return allocate(bytes); }
  cuda::Stream make_stream() override { return allocate(0); }
  cuda::Event make_event() override { return allocate(0); }
  void record(const cuda::Event& /*event*/, void* /*stream*/) override {}
  bool reached(const cuda::Event& /*event*/) override { return true; }
  void hold(void* /*stream*/, const cuda::Event& /*event*/) override {}
  void synchronize(void* /*stream*/) override {}

  void copy(void* to, const void* from, size_t bytes, void* /*stream*/) override {
    if (bytes > 0) std::memcpy(to, from, bytes);
  }
  void convert(void* to, comm::DataType to_type, const void* from, comm::DataType from_type,
               size_t count, double scale, void* /*stream*/) override {
    comm::convert({to, count, to_type}, {const_cast<void*>(from), count, from_type}, scale);
  }
  void reduce(void* into, const void* from, size_t count, comm::DataType type,
              comm::Reduction reduction, void* /*stream*/) override {
    comm::reduce(into, from, count, type, reduction);
  }
  void checksum(uint64_t* sum, const void* data, size_t bytes, void* /*stream*/) override {
    *sum = 0;
    for (size_t i = 0; i < cuda::checksum_terms(bytes); ++i)
      *sum += cuda::checksum_term(static_cast<const uint8_t*>(data), bytes, i);
  }
};

}  // namespace sgang::test
