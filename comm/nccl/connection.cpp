#include "comm/nccl/connection.h"

#include <array>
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

// Both ways to end a communicator block, whatever its configuration. Unlike std::async's, this
// future can be given up on.
std::future<void> end_in_background(ncclResult_t (*end)(ncclComm_t), ncclComm_t comm) {
  std::packaged_task<void()> task([=] { end(comm); });
  std::future<void> ended = task.get_future();
  std::thread(std::move(task)).detach();
  return ended;
}

}  // namespace

void load() { api(); }

ncclUniqueId make_id() {
  ncclUniqueId id{};
  api().check(api().ncclGetUniqueId(&id));
  return id;
}

Connection::Connection(const ncclUniqueId& id, int rank, int size) : rank_(rank), size_(size) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  // A failure here is thrown by the first operation, like any later one.
  first_result_ = api().ncclCommInitRankConfig(&comm_, size, id, rank, &config);
}

Connection::~Connection() {
  if (comm_ != nullptr && !failed(first_result_) && finalize(comm_)) {
    // It waits for the node's other ranks, of which one may be frozen.
    end_in_background(api().ncclCommDestroy, comm_).wait_for(longest_close);
    return;
  }
  abort();
  if (aborted_.valid() && aborted_.wait_for(longest_abort) == std::future_status::timeout) {
    log_line(
        "sgang: NCCL's abort hangs, and its kernels may yet write to memory; ending this rank");
    std::_Exit(exit_failure);
  }
}

void Connection::require_open() const {
  api().check(first_result_);
  if (comm_ == nullptr) throw Broken(std::nullopt, "NCCL has been aborted");
}

bool Connection::settled() {
  const std::scoped_lock lock(mutex_);
  require_open();
  return is_settled(comm_);
}

void Connection::abort() {
  const std::scoped_lock lock(mutex_);
  if (comm_ != nullptr)
    aborted_ = end_in_background(api().ncclCommAbort, std::exchange(comm_, nullptr));
}

void Connection::enqueue(std::span<const Operation> operations, void* stream) {
  const std::scoped_lock lock(mutex_);
  require_open();
  api().check(api().ncclGroupStart());
  // A group that is left open would swallow the next communicator's calls.
  ncclResult_t result = ncclSuccess;
  for (size_t i = 0; i < operations.size() && !failed(result); ++i)
    result = call(operations[i], static_cast<cudaStream_t>(stream));
  const ncclResult_t ended = api().ncclGroupEnd();
  api().check(result);
  api().check(ended);
}

ncclResult_t Connection::call(const Operation& operation, cudaStream_t stream) const {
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
      return nccl.ncclAllReduce(data, data, count, type, how, comm_, stream);
    case Verb::broadcast:
      return nccl.ncclBroadcast(data, data, count, type, operation.peer, comm_, stream);
    case Verb::send:
      return nccl.ncclSend(data, count, type, operation.peer, comm_, stream);
    case Verb::receive:
      return nccl.ncclRecv(data, count, type, operation.peer, comm_, stream);
    default:
      break;
  }
  const bool gathers = operation.verb == Verb::allgather;
  if (const size_t each = count / size_; count % size_ == 0) {
    void* const own = buffer.part(each * rank_, each).data;
    return gathers ? nccl.ncclAllGather(own, data, each, type, comm_, stream)
                   : nccl.ncclReduceScatter(data, own, each, type, how, comm_, stream);
  }
  // NCCL's own two take only equal parts.
  ncclResult_t result = ncclSuccess;
  for (int owner = 0; owner < size_ && !failed(result); ++owner) {
    const auto [first, length] = share_of(count, size_, owner);
    void* const part = buffer.part(first, length).data;
    if (length == 0) break;
    result = gathers ? nccl.ncclBroadcast(part, part, length, type, owner, comm_, stream)
                     : nccl.ncclReduce(part, part, length, type, how, owner, comm_, stream);
  }
  return result;
}

}  // namespace sgang::comm::nccl
