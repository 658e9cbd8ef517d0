#include "comm/nccl/backend.h"

#include <cstring>
#include <deque>

#include "comm/core/library.h"
#include "comm/nccl/connection.h"

namespace sgang::comm {
namespace {

ncclUniqueId id_of(const Generation& generation) {
  const std::string& bytes =
      generation.nccl_id.empty() ? generation.members.front().address : generation.nccl_id;
  ncclUniqueId id{};
  if (bytes.size() != sizeof id) throw Error("generation {} has no NCCL id", generation.number);
  std::memcpy(&id, bytes.data(), sizeof id);
  return id;
}

// The GPU's copy of a buffer that is on the host. Copying to memory that is not pinned would block
// behind NCCL's kernel.
struct Bounce {
  size_t capacity = 0;
  cuda::Memory device;
  cuda::Memory host;

  void reserve(cuda::Device& gpu, size_t bytes) {
    if (capacity >= bytes) return;
    *this = {};
    *this = {bytes, gpu.allocate(bytes), gpu.allocate_pinned(bytes)};
  }
};

// A kernel that is aborted stops waiting for its peers, and goes on writing to them. So a receive
// can end with wrong values and no error, and each message is followed by its checksum.
struct Checksums {
  uint64_t computed = 0;
  uint64_t received = 0;
};

class NcclLibrary final : public Library {
 public:
  NcclLibrary(cuda::Device& device, const Generation& generation, int rank, size_t piece_bytes)
      : device_(device),
        piece_bytes_(piece_bytes),
        connection_(device, id_of(generation), rank, static_cast<int>(generation.members.size())) {}

  std::string name() const override { return "nccl"; }
  bool on_gpu() const override { return true; }
  void abort() override { connection_.abort(); }

  // Marks the place in the caller's stream now. By its turn more work may be queued there, which it
  // should overlap and not follow.
  void expect(const Operation& operation) override {
    const Buffer& buffer = operation.buffer;
    if (operation.verb == Verb::barrier || buffer.count == 0 || buffer.memory == Memory::host)
      return;
    cuda::Event event = device_.make_event();
    device_.record(event, operation.stream);
    ready_.push_back(std::move(event));
  }

  void issue(std::span<const Operation> operations) override {
    for (const Operation& operation : operations) {
      if (operation.buffer.count == 0) continue;
      if (operation.buffer.memory == Memory::device) {
        device_.hold(stream_.get(), ready_.front());
        ready_.pop_front();
      }
      cut_into_pieces(operation);
    }
    together_ = operations.size() > 1;
  }

  bool finished() override {
    device_.activate();
    while (phase_ != Phase::idle || !pieces_.empty()) {
      if (!connection_.settled()) return false;
      if (phase_ == Phase::idle) {
        enqueue();
      } else if (phase_ == Phase::enqueuing) {
        enqueue_results();
      } else if (device_.reached(done_) && connection_.settled()) {
        take_results();
      } else {
        return false;
      }
    }
    return true;
  }

 private:
  enum class Phase : uint8_t { idle, enqueuing, running };

  // Wherever its buffer is, since a peer's may be elsewhere.
  void cut_into_pieces(const Operation& whole) {
    const size_t count = whole.buffer.count;
    const bool has_parts = whole.verb == Verb::allgather || whole.verb == Verb::reduce_scatter;
    const size_t most = has_parts ? count : piece_bytes_ / size_of(whole.buffer.type);
    for (size_t first = 0; first < count; first += most)
      pieces_.emplace_back(whole).buffer = whole.buffer.part(first, std::min(most, count - first));
  }

  Buffer on_device(size_t index) const {
    const Buffer& buffer = batch_[index].buffer;
    void* const data = buffer.memory == Memory::host ? bounces_[index].device.get() : buffer.data;
    return {data, buffer.count, buffer.type, Memory::device};
  }

  static Checksums* checksums(const cuda::Memory& memory) {
    return static_cast<Checksums*>(memory.get());
  }

  void compute_checksum(size_t index) {
    const Buffer buffer = on_device(index);
    device_.checksum(&checksums(checksums_.device)[index].computed, buffer.data, buffer.bytes(),
                     stream_.get());
  }

  void enqueue() {
    const auto end = together_ ? pieces_.end() : pieces_.begin() + 1;
    batch_.assign(pieces_.begin(), end);
    pieces_.erase(pieces_.begin(), end);
    bounces_.resize(std::max(bounces_.size(), batch_.size()));
    checksums_.reserve(device_, batch_.size() * sizeof(Checksums));
    std::vector<Operation> calls;
    for (size_t i = 0; i < batch_.size(); ++i) {
      const auto& [verb, buffer, reduction, peer, timeout, stream] = batch_[i];
      Bounce& bounce = bounces_[i];
      if (buffer.memory == Memory::host) bounce.reserve(device_, buffer.bytes());
      if (buffer.memory == Memory::host && verb != Verb::receive) {
        std::memcpy(bounce.host.get(), buffer.data, buffer.bytes());
        device_.copy(bounce.device.get(), bounce.host.get(), buffer.bytes(), stream_.get());
      }
      calls.push_back({verb, on_device(i), reduction, peer});
      if (!batch_[i].pairwise()) continue;
      if (verb == Verb::send) compute_checksum(i);
      Checksums& both = checksums(checksums_.device)[i];
      uint64_t* const travels = verb == Verb::send ? &both.computed : &both.received;
      calls.push_back({verb, {travels, 1, DataType::int64, Memory::device}, reduction, peer});
    }
    connection_.enqueue(std::move(calls), stream_.get());
    phase_ = Phase::enqueuing;
  }

  bool comes_back(size_t index) const {
    return batch_[index].buffer.memory == Memory::host && batch_[index].verb != Verb::send;
  }

  // Only now are NCCL's kernels on the stream.
  void enqueue_results() {
    for (size_t i = 0; i < batch_.size(); ++i) {
      if (batch_[i].verb == Verb::receive) compute_checksum(i);
      if (!comes_back(i)) continue;
      device_.copy(bounces_[i].host.get(), bounces_[i].device.get(), batch_[i].buffer.bytes(),
                   stream_.get());
    }
    if (batch_.front().pairwise()) {
      device_.copy(checksums_.host.get(), checksums_.device.get(),
                   batch_.size() * sizeof(Checksums), stream_.get());
    }
    device_.record(done_, stream_.get());
    phase_ = Phase::running;
  }

  void take_results() {
    size_t kept = 0;
    for (size_t i = 0; i < batch_.size(); ++i) {
      const Checksums& both = checksums(checksums_.host)[i];
      if (batch_[i].verb == Verb::receive && both.computed != both.received)
        throw Broken(std::nullopt, fmt::format("rank {} has aborted a send", batch_[i].peer));
      const Buffer& buffer = batch_[i].buffer;
      if (comes_back(i)) std::memcpy(buffer.data, bounces_[i].host.get(), buffer.bytes());
      kept += bounces_[i].capacity;
    }
    if (kept > piece_bytes_) bounces_.clear();
    phase_ = Phase::idle;
  }

  cuda::Device& device_;
  size_t piece_bytes_;
  cuda::Stream stream_ = device_.make_stream();
  std::deque<cuda::Event> ready_;
  cuda::Event done_ = device_.make_event();
  Phase phase_ = Phase::idle;
  std::deque<Operation> pieces_;  // that are yet to be enqueued
  bool together_ = false;         // or else one by one, through one bounce buffer
  std::vector<Operation> batch_;
  std::vector<Bounce> bounces_;
  Bounce checksums_;
  nccl::Connection connection_;  // last, since its kernels use the rest
};

// Any member may be the first of the next generation, so each offers an id as its address. NCCL
// keeps a thread listening for each id that is not used.
class NcclEndpoint final : public Endpoint {
 public:
  NcclEndpoint(cuda::Device& device, size_t piece_bytes)
      : device_(device), piece_bytes_(piece_bytes) {}

  std::string address() const override { return {reinterpret_cast<const char*>(&id_), sizeof id_}; }

  std::unique_ptr<Communicator> connect(Generation generation, MemberId self) override {
    const int rank = rank_of(generation, self);
    auto library = std::make_unique<NcclLibrary>(device_, generation, rank, piece_bytes_);
    return make_communicator(std::move(library), std::move(generation), rank);
  }

 private:
  cuda::Device& device_;
  size_t piece_bytes_;
  ncclUniqueId id_ = nccl::make_id();
};

class NcclBackend final : public Backend {
 public:
  NcclBackend(cuda::Device& device, size_t piece_bytes)
      : device_(device), piece_bytes_(piece_bytes) {
    nccl::load();
  }

  std::unique_ptr<Endpoint> open() override {
    return std::make_unique<NcclEndpoint>(device_, piece_bytes_);
  }

 private:
  cuda::Device& device_;
  size_t piece_bytes_;
};

}  // namespace

std::unique_ptr<Backend> make_nccl_backend(cuda::Device& device, size_t piece_bytes) {
  return std::make_unique<NcclBackend>(device, piece_bytes);
}

}  // namespace sgang::comm
