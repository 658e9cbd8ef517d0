#include "comm/nccl/backend.h"

#include <nccl.h>

#include <array>
#include <cstring>
#include <deque>
#include <thread>

#include "base/memory.h"
#include "comm/core/library.h"
#include "comm/core/shared_object.h"

namespace sgang::comm {
namespace {

struct Nccl {
  SharedObject object{"libnccl.so.2", RTLD_LOCAL, "load NCCL's module, or set LD_LIBRARY_PATH"};
  SGANG_IMPORT(ncclGetErrorString);
  SGANG_IMPORT(ncclGetUniqueId);
  SGANG_IMPORT(ncclCommInitRankConfig);
  SGANG_IMPORT(ncclCommGetAsyncError);
  SGANG_IMPORT(ncclCommFinalize);
  SGANG_IMPORT(ncclCommDestroy);
  SGANG_IMPORT(ncclCommAbort);
  SGANG_IMPORT(ncclGroupStart);
  SGANG_IMPORT(ncclGroupEnd);
  SGANG_IMPORT(ncclAllReduce);
  SGANG_IMPORT(ncclReduceScatter);
  SGANG_IMPORT(ncclReduce);
  SGANG_IMPORT(ncclAllGather);
  SGANG_IMPORT(ncclBroadcast);
  SGANG_IMPORT(ncclSend);
  SGANG_IMPORT(ncclRecv);

  // False while a call that did not block is still under way.
  bool check(ncclResult_t result) const {
    if (result == ncclSuccess || result == ncclInProgress) return result == ncclSuccess;
    const std::string text = std::string("NCCL failed: ") + ncclGetErrorString(result);
    // A dead peer shows as one of these two.
    if (result == ncclRemoteError || result == ncclSystemError) throw Broken(std::nullopt, text);
    throw Error("{}; NCCL_DEBUG=WARN has it say more", text);
  }
};

bool failed(ncclResult_t result) { return result != ncclSuccess && result != ncclInProgress; }

const Nccl& nccl() {
  static const Nccl loaded;
  return loaded;
}

// The communicator does not block, which is what makes it safe to abort at any moment. Until one of
// its calls has settled, the only others that it takes are to ask after that one and to abort.
class NcclLibrary final : public Library {
 public:
  NcclLibrary(cuda::Device& device, const Generation& generation, int rank)
      : device_(device), rank_(rank), size_(static_cast<int>(generation.members.size())) {
    const std::string& bytes =
        generation.nccl_id.empty() ? generation.members.front().address : generation.nccl_id;
    ncclUniqueId id{};
    if (bytes.size() != sizeof id) throw Error("generation {} has no NCCL id", generation.number);
    std::memcpy(&id, bytes.data(), sizeof id);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    device_.activate();
    // A failure here is thrown by the first operation, like any later one.
    first_result_ = nccl_.ncclCommInitRankConfig(&comm_, size_, id, rank, &config);
  }

  ~NcclLibrary() override {
    try {
      if (comm_ != nullptr && finalize()) nccl_.ncclCommDestroy(std::exchange(comm_, nullptr));
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it is aborted instead
    }
    abort();
  }

  std::string name() const override { return "nccl"; }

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
    batch_.assign(operations.begin(), operations.end());
    std::erase_if(batch_, [](const Operation& operation) { return operation.buffer.count == 0; });
    phase_ = batch_.empty() ? Phase::idle : Phase::waiting;
  }

  bool finished() override {
    if (phase_ == Phase::idle) return true;
    device_.activate();
    if (!settled()) return false;
    if (phase_ == Phase::waiting) {
      enqueue();
      phase_ = Phase::enqueuing;
      if (!settled()) return false;
    }
    // Only now are NCCL's kernels on the stream.
    if (phase_ == Phase::enqueuing) {
      for (size_t i = 0; i < batch_.size(); ++i) {
        const Buffer& buffer = batch_[i].buffer;
        if (buffer.memory == Memory::device) continue;
        device_.copy(copies_[i].host.get(), copies_[i].device.get(), buffer.bytes(), stream_.get());
      }
      device_.record(done_, stream_.get());
      phase_ = Phase::running;
    }
    if (!device_.reached(done_) || !settled()) return false;
    for (size_t i = 0; i < batch_.size(); ++i) {
      const Buffer& buffer = batch_[i].buffer;
      if (buffer.memory == Memory::host)
        std::memcpy(buffer.data, copies_[i].host.get(), buffer.bytes());
    }
    phase_ = Phase::idle;
    return true;
  }

  void abort() override {
    if (comm_ != nullptr) nccl_.ncclCommAbort(std::exchange(comm_, nullptr));
  }

  // cudaFree, and the first launch of a kernel, wait for every kernel on the device.
  void unblock() override {
    device_.activate();
    abort();
  }

 private:
  enum class Phase : uint8_t { idle, waiting, enqueuing, running };

  // For a buffer on the host. Copying to memory that is not pinned would block behind NCCL's
  // kernel.
  struct Copy {
    size_t capacity = 0;
    cuda::Memory device;
    cuda::Memory host;
  };

  bool settled() const {
    nccl_.check(first_result_);
    ncclResult_t state = ncclSuccess;
    nccl_.check(nccl_.ncclCommGetAsyncError(comm_, &state));
    return nccl_.check(state);
  }

  // False if that would have to wait for a peer.
  bool finalize() {
    device_.activate();
    if (!settled()) return false;
    nccl_.check(nccl_.ncclCommFinalize(comm_));
    for (const auto deadline = Clock::now() + 5s; !settled(); std::this_thread::sleep_for(1ms)) {
      if (Clock::now() > deadline) return false;
    }
    return true;
  }

  Buffer on_device(const Operation& operation, Copy& copy) {
    Buffer buffer = operation.buffer;
    if (buffer.memory == Memory::device) {
      device_.hold(stream_.get(), ready_.front());
      ready_.pop_front();
      return buffer;
    }
    if (copy.capacity < buffer.bytes()) {
      copy = {buffer.bytes(), device_.allocate(buffer.bytes()),
              device_.allocate_pinned(buffer.bytes())};
    }
    std::memcpy(copy.host.get(), buffer.data, buffer.bytes());
    device_.copy(copy.device.get(), copy.host.get(), buffer.bytes(), stream_.get());
    buffer.data = copy.device.get();
    return buffer;
  }

  void enqueue() {
    copies_.resize(std::max(copies_.size(), batch_.size()));
    std::vector<Buffer> buffers;
    for (size_t i = 0; i < batch_.size(); ++i) buffers.push_back(on_device(batch_[i], copies_[i]));
    nccl_.check(nccl_.ncclGroupStart());
    // A group that is left open would swallow the next communicator's calls.
    ncclResult_t result = ncclSuccess;
    for (size_t i = 0; i < batch_.size() && !failed(result); ++i)
      result = call(batch_[i], buffers[i]);
    const ncclResult_t ended = nccl_.ncclGroupEnd();
    nccl_.check(result);
    nccl_.check(ended);
  }

  ncclResult_t call(const Operation& operation, const Buffer& buffer) const {
    constexpr std::array types{ncclUint8,    ncclInt32,   ncclInt64,  ncclFloat16,
                               ncclBfloat16, ncclFloat32, ncclFloat64};
    constexpr std::array reductions{ncclSum, ncclMin, ncclMax};
    const ncclDataType_t type = types[static_cast<size_t>(buffer.type)];
    const ncclRedOp_t how = reductions[static_cast<size_t>(operation.reduction)];
    auto* const stream = static_cast<cudaStream_t>(stream_.get());
    void* const data = buffer.data;
    const size_t count = buffer.count;
    switch (operation.verb) {
      case Verb::allreduce:
        return nccl_.ncclAllReduce(data, data, count, type, how, comm_, stream);
      case Verb::broadcast:
        return nccl_.ncclBroadcast(data, data, count, type, operation.peer, comm_, stream);
      case Verb::send:
        return nccl_.ncclSend(data, count, type, operation.peer, comm_, stream);
      case Verb::receive:
        return nccl_.ncclRecv(data, count, type, operation.peer, comm_, stream);
      default:
        break;
    }
    const bool gathers = operation.verb == Verb::allgather;
    if (const size_t each = count / size_; count % size_ == 0) {
      void* const own = buffer.part(each * rank_, each).data;
      return gathers ? nccl_.ncclAllGather(own, data, each, type, comm_, stream)
                     : nccl_.ncclReduceScatter(data, own, each, type, how, comm_, stream);
    }
    // NCCL's own two take only equal parts.
    ncclResult_t result = ncclSuccess;
    for (int owner = 0; owner < size_ && !failed(result); ++owner) {
      const auto [first, length] = share_of(count, size_, owner);
      void* const part = buffer.part(first, length).data;
      if (length == 0) break;
      result = gathers ? nccl_.ncclBroadcast(part, part, length, type, owner, comm_, stream)
                       : nccl_.ncclReduce(part, part, length, type, how, owner, comm_, stream);
    }
    return result;
  }

  const Nccl& nccl_ = nccl();
  cuda::Device& device_;
  int rank_;
  int size_;
  cuda::Stream stream_ = device_.make_stream();
  std::deque<cuda::Event> ready_;
  cuda::Event done_ = device_.make_event();
  ncclComm_t comm_ = nullptr;
  ncclResult_t first_result_ = ncclSuccess;
  Phase phase_ = Phase::idle;
  std::vector<Operation> batch_;
  std::vector<Copy> copies_;
};

// Any member may be the first of the next generation, so each offers an id as its address. NCCL
// keeps a thread listening for each id that is not used.
class NcclEndpoint final : public Endpoint {
 public:
  explicit NcclEndpoint(cuda::Device& device) : device_(device) {
    nccl().check(nccl().ncclGetUniqueId(&id_));
  }

  std::string address() const override { return {reinterpret_cast<const char*>(&id_), sizeof id_}; }

  std::unique_ptr<Communicator> connect(Generation generation, MemberId self) override {
    const int rank = rank_of(generation, self);
    auto library = std::make_unique<NcclLibrary>(device_, generation, rank);
    return make_communicator(std::move(library), std::move(generation), rank);
  }

 private:
  cuda::Device& device_;
  ncclUniqueId id_{};
};

class NcclBackend final : public Backend {
 public:
  explicit NcclBackend(cuda::Device& device) : device_(device) { nccl(); }

  std::unique_ptr<Endpoint> open() override { return std::make_unique<NcclEndpoint>(device_); }

 private:
  cuda::Device& device_;
};

}  // namespace

std::unique_ptr<Backend> make_nccl_backend(cuda::Device& device) {
  return std::make_unique<NcclBackend>(device);
}

}  // namespace sgang::comm
