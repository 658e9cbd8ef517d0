#include "comm/nccl/connection.h"

#include <array>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "base/memory.h"
#include "base/text.h"
#include "comm/core/shared_object.h"

namespace sgang::comm::nccl {
namespace {

constexpr Duration longest_close = 5s;
constexpr Duration longest_abort = 60s;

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
    // A dead peer shows as one of these.
    if (result == ncclRemoteError || result == ncclSystemError || result == ncclInternalError)
      throw Broken(std::nullopt, text);
    throw Error("{}; NCCL_DEBUG=WARN has it say more", text);
  }
};

bool failed(ncclResult_t result) { return result != ncclSuccess && result != ncclInProgress; }

const Nccl& api() {
  static const Nccl loaded;
  return loaded;
}

bool is_settled(ncclComm_t comm) {
  ncclResult_t state = ncclSuccess;
  api().check(api().ncclCommGetAsyncError(comm, &state));
  return api().check(state);
}

// Lets what this rank has sent arrive. False if that would have to wait for a peer.
bool finalize(ncclComm_t comm) {
  try {
    if (!is_settled(comm)) return false;
    api().check(api().ncclCommFinalize(comm));
    for (const auto deadline = Clock::now() + longest_close; !is_settled(comm);) {
      if (Clock::now() > deadline) return false;
      std::this_thread::sleep_for(1ms);
    }
    return true;
  } catch (const Error&) {
    return false;
  }
}

ncclResult_t call(const Operation& operation, ncclComm_t comm, int rank, int size,
                  cudaStream_t stream) {
  const Nccl& nccl = api();
  const Buffer& buffer = operation.buffer;
  constexpr std::array types{ncclUint8,    ncclInt32,   ncclInt64,  ncclFloat16,
                             ncclBfloat16, ncclFloat32, ncclFloat64};
  constexpr std::array reductions{ncclSum, ncclMin, ncclMax};
  const ncclDataType_t type = types[static_cast<size_t>(buffer.type)];
  const ncclRedOp_t how = reductions[static_cast<size_t>(operation.reduction)];
  void* const data = buffer.data;
  const size_t count = buffer.count;
  switch (operation.verb) {
    case Verb::allreduce:
      return nccl.ncclAllReduce(data, data, count, type, how, comm, stream);
    case Verb::broadcast:
      return nccl.ncclBroadcast(data, data, count, type, operation.peer, comm, stream);
    case Verb::send:
      return nccl.ncclSend(data, count, type, operation.peer, comm, stream);
    case Verb::receive:
      return nccl.ncclRecv(data, count, type, operation.peer, comm, stream);
    default:
      break;
  }
  const bool gathers = operation.verb == Verb::allgather;
  if (const size_t each = count / size; count % size == 0) {
    void* const own = buffer.part(each * rank, each).data;
    return gathers ? nccl.ncclAllGather(own, data, each, type, comm, stream)
                   : nccl.ncclReduceScatter(data, own, each, type, how, comm, stream);
  }
  // NCCL's own two take only equal parts.
  ncclResult_t result = ncclSuccess;
  for (int owner = 0; owner < size && !failed(result); ++owner) {
    const auto [first, length] = share_of(count, size, owner);
    void* const part = buffer.part(first, length).data;
    if (length == 0) break;
    result = gathers ? nccl.ncclBroadcast(part, part, length, type, owner, comm, stream)
                     : nccl.ncclReduce(part, part, length, type, how, owner, comm, stream);
  }
  return result;
}

}  // namespace

// The communicator does not block, which is what makes it safe to abort at any moment. Until one of
// its calls has settled, the only others that it takes are to ask after that one and to abort.
class Connection::Caller {
 public:
  enum class End : uint8_t { none, close, abort };

  Caller(int rank, int size) : rank_(rank), size_(size) {}

  void run(cuda::Device& device, const ncclUniqueId& id) {
    try {
      device.activate();
      ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
      config.blocking = 0;
      api().check(api().ncclCommInitRankConfig(&comm_, size_, id, rank_, &config));
      if (serve() == End::close && finalize(comm_)) {
        finalized = true;
        api().ncclCommDestroy(comm_);
        return;
      }
    } catch (const std::exception&) {
      const std::scoped_lock lock(mutex_);
      if (!failure_) failure_ = std::current_exception();
    }
    if (comm_ != nullptr) api().ncclCommAbort(comm_);
  }

  bool settled() {
    const std::scoped_lock lock(mutex_);
    if (failure_) std::rethrow_exception(failure_);
    return settled_;
  }

  void enqueue(std::vector<Operation> operations, void* stream) {
    const std::scoped_lock lock(mutex_);
    group_ = std::move(operations);
    stream_ = static_cast<cudaStream_t>(stream);
    settled_ = false;
    asked_.notify_one();
  }

  void end(End how) {
    const std::scoped_lock lock(mutex_);
    end_ = std::max(end_, how);
    if (!failure_)
      failure_ = std::make_exception_ptr(Broken(std::nullopt, "NCCL has been aborted"));
    asked_.notify_one();
  }

  std::atomic<bool> finalized = false;

 private:
  End serve() {
    for (std::unique_lock lock(mutex_); end_ == End::none;) {
      const std::vector<Operation> group = std::exchange(group_, {});
      auto* const stream = stream_;
      lock.unlock();
      if (!group.empty()) launch(group, stream);
      const bool settled = is_settled(comm_);
      lock.lock();
      settled_ = settled && group_.empty();
      // When it has settled, it is asked only whether a peer has died.
      asked_.wait_for(lock, settled ? 5'000us : 10us,
                      [this] { return end_ != End::none || !group_.empty(); });
    }
    const std::scoped_lock lock(mutex_);
    return end_;
  }

  void launch(const std::vector<Operation>& group, cudaStream_t stream) const {
    api().check(api().ncclGroupStart());
    ncclResult_t result = ncclSuccess;
    for (size_t i = 0; i < group.size() && !failed(result); ++i)
      result = call(group[i], comm_, rank_, size_, stream);
    const ncclResult_t ended = api().ncclGroupEnd();
    api().check(result);
    api().check(ended);
  }

  int rank_;
  int size_;
  ncclComm_t comm_ = nullptr;

  std::mutex mutex_;  // guards all below
  std::condition_variable asked_;
  std::vector<Operation> group_;
  cudaStream_t stream_ = nullptr;
  bool settled_ = false;
  End end_ = End::none;
  std::exception_ptr failure_;
};

void load() { api(); }

ncclUniqueId make_id() {
  ncclUniqueId id{};
  api().check(api().ncclGetUniqueId(&id));
  return id;
}

Connection::Connection(cuda::Device& device, const ncclUniqueId& id, int rank, int size)
    : caller_(std::make_shared<Caller>(rank, size)) {
  // Unlike std::async's, this future can be given up on.
  std::packaged_task<void()> task([caller = caller_, &device, id] { caller->run(device, id); });
  ended_ = task.get_future();
  thread_ = std::thread(std::move(task));
}

Connection::~Connection() {
  caller_->end(Caller::End::close);
  const auto deadline = Clock::now() + longest_abort;
  while (ended_.wait_for(longest_close) == std::future_status::timeout) {
    // Destroying it waits for the node's other ranks, of which one may be frozen.
    if (caller_->finalized) {
      thread_.detach();
      return;
    }
    if (Clock::now() < deadline) continue;
    log_line(
        "sgang: NCCL's abort hangs, and its kernels may yet write to memory; ending this rank");
    std::_Exit(exit_failure);
  }
  thread_.join();
}

bool Connection::settled() { return caller_->settled(); }

void Connection::enqueue(std::vector<Operation> operations, void* stream) {
  caller_->enqueue(std::move(operations), stream);
}

void Connection::abort() { caller_->end(Caller::End::abort); }

}  // namespace sgang::comm::nccl
