// Is loaded as libnccl.so.2, for ranks that are threads of one process and whose "device" memory is
// the host's. It computes real results, logs its calls, and refuses any that NCCL's manual forbids
// on a communicator that does not block. An abort is as in NCCL's source: the aborted kernels stop
// waiting and write on, so their peers' calls end with wrong values and no error.

#include <nccl.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "cuda/api/elements.h"

using sgang::cuda::DataType;
using sgang::cuda::Reduction;

struct Call {
  std::string name;
  const char* from = nullptr;
  char* to = nullptr;
  size_t count = 0;
  DataType type = DataType::byte;
  ncclRedOp_t how = ncclSum;
  int peer = 0;

  size_t bytes() const { return count * sgang::cuda::size_of(type); }
  bool pairwise() const { return name == "Send" || name == "Recv"; }
};

struct World {
  std::vector<ncclComm*> ranks;
  size_t came = 0;
  bool broken = false;
};

struct ncclComm {
  std::shared_ptr<World> world;
  int rank = 0;
  std::deque<Call> calls;
  bool settled = false;  // the caller has been told that its last call has
  bool finalized = false;
  std::thread::id thread = std::this_thread::get_id();
};

namespace {

std::mutex mutex;
std::map<std::string, std::shared_ptr<World>> worlds;
int ids = 0;
size_t stalled_bytes = 0;
std::mutex log_mutex;
std::map<int, std::string> calls_made;  // by rank
std::atomic<ncclResult_t> death_shows_as = ncclRemoteError;
std::atomic<bool> ends_block = false;
thread_local bool in_group = false;
thread_local ncclComm* grouped = nullptr;
thread_local std::vector<Call> group;

void note(int rank, const std::string& name) {
  const std::scoped_lock lock(log_mutex);
  calls_made[rank] += (calls_made[rank].empty() ? "" : " ") + name;
}

ncclResult_t misuse(const std::string& name) {
  note(0, "MISUSE:" + name);
  return ncclInvalidUsage;
}

void combine(std::vector<char>& into, const Call& call) {
  sgang::cuda::with_type(call.type, [&]<typename T>(T) {
    T* const a = reinterpret_cast<T*>(into.data());
    const T* const b = reinterpret_cast<const T*>(call.from);
    for (size_t i = 0; i < into.size() / sizeof(T); ++i) {
      a[i] = call.how == ncclSum   ? sgang::cuda::combine<Reduction::sum>(a[i], b[i])
             : call.how == ncclMin ? sgang::cuda::combine<Reduction::min>(a[i], b[i])
                                   : sgang::cuda::combine<Reduction::max>(a[i], b[i]);
    }
  });
}

bool is_stalled(const ncclComm* rank) {
  return rank != nullptr && !rank->calls.empty() && rank->calls.front().bytes() == stalled_bytes;
}

// If every rank has come to it. As in NCCL, ranks that disagree wait for ever.
bool run_collective(World& world) {
  std::vector<Call> calls;
  for (const ncclComm* rank : world.ranks) {
    if (rank == nullptr || rank->calls.empty() || rank->calls.front().pairwise() ||
        is_stalled(rank))
      return false;
    const Call& call = calls.emplace_back(rank->calls.front());
    if (call.name != calls[0].name || call.bytes() != calls[0].bytes() ||
        call.peer != calls[0].peer)
      return false;
  }
  const Call& first = calls[0];
  const bool scatters = first.name == "ReduceScatter";
  const char* const start = calls[first.peer].from;
  std::vector<char> result(start, start + first.bytes() * (scatters ? calls.size() : 1));
  for (size_t rank = 0; rank < calls.size(); ++rank) {
    if (static_cast<int>(rank) == first.peer || first.name == "Broadcast") continue;
    if (first.name == "AllGather") {
      result.insert(result.end(), calls[rank].from, calls[rank].from + first.bytes());
    } else {
      combine(result, calls[rank]);
    }
  }
  for (size_t rank = 0; rank < calls.size(); ++rank) {
    world.ranks[rank]->calls.pop_front();
    if (first.name == "Reduce" && static_cast<int>(rank) != first.peer) continue;
    std::memcpy(calls[rank].to, result.data() + (scatters ? rank * first.bytes() : 0),
                scatters ? first.bytes() : result.size());
  }
  return true;
}

bool run_transfer(ncclComm& own) {
  for (auto receive = own.calls.begin(); receive != own.calls.end(); ++receive) {
    ncclComm* const peer = receive->name == "Recv" ? own.world->ranks[receive->peer] : nullptr;
    if (peer == nullptr || is_stalled(peer)) continue;
    const auto send = std::ranges::find_if(peer->calls, [&](const Call& call) {
      return call.name == "Send" && call.peer == own.rank;
    });
    if (send == peer->calls.end() || send->bytes() != receive->bytes()) continue;
    std::memcpy(receive->to, send->from, send->bytes());
    send->name = receive->name = "";
    for (ncclComm* side : {&own, peer})
      std::erase_if(side->calls, [](const Call& call) { return call.name.empty(); });
    return true;
  }
  return false;
}

void spoil_peers(ncclComm& aborted) {
  if (!is_stalled(&aborted)) return;
  const bool pairwise = aborted.calls.front().pairwise();
  stalled_bytes = 0;
  std::vector<char*> spoiled;
  for (const ncclComm* peer : aborted.world->ranks) {
    if (peer != nullptr && !peer->calls.empty() && peer->calls.front().to != nullptr)
      spoiled.push_back(peer->calls.front().to);
  }
  for (ncclComm* peer : aborted.world->ranks) {
    while (peer != nullptr && (pairwise ? run_transfer(*peer) : run_collective(*peer->world))) {
    }
  }
  for (char* const values : spoiled) values[0] ^= 1;
}

ncclResult_t add(const char* name, const void* from, void* to, size_t count, ncclDataType_t type,
                 ncclRedOp_t how, int peer, ncclComm* comm) {
  if (!in_group || !comm->settled || comm->finalized) return misuse(name);
  note(comm->rank, name);
  const std::map<ncclDataType_t, DataType> types{
      {ncclUint8, DataType::byte},        {ncclInt32, DataType::int32},
      {ncclInt64, DataType::int64},       {ncclFloat16, DataType::float16},
      {ncclBfloat16, DataType::bfloat16}, {ncclFloat32, DataType::float32},
      {ncclFloat64, DataType::float64}};
  group.push_back({name, static_cast<const char*>(from), static_cast<char*>(to), count,
                   types.at(type), how, peer});
  grouped = comm;
  return ncclSuccess;
}

}  // namespace

// A rank's calls since this was last asked. Those that are forbidden count as rank 0's.
extern "C" const char* nccl_double_log(int rank) {
  static thread_local std::string taken;
  const std::scoped_lock lock(log_mutex);
  return (taken = std::exchange(calls_made[rank], {})).c_str();
}

extern "C" void nccl_double_show_death_as(int result) {
  death_shows_as = static_cast<ncclResult_t>(result);
}

// While it is set, aborting and destroying block.
extern "C" void nccl_double_block_ends(bool blocked) {
  ends_block = blocked;
  ends_block.notify_all();
}

// Calls of that many bytes make no progress, as if the network were slow. Returns how many ranks
// are in one.
extern "C" int nccl_double_stall(size_t bytes) {
  const std::scoped_lock lock(mutex);
  stalled_bytes = bytes;
  int stalled = 0;
  for (const auto& [id, world] : worlds)
    stalled += static_cast<int>(std::ranges::count_if(world->ranks, is_stalled));
  return stalled;
}

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclRemoteError ? "remote process exited" : "invalid usage";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* uniqueId) {
  const std::scoped_lock lock(mutex);
  *uniqueId = {};
  std::to_string(++ids).copy(uniqueId->internal, sizeof uniqueId->internal);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t* config) {
  if (config == nullptr || config->blocking != 0 || in_group) return misuse("Init");
  note(rank, "Init");
  const std::scoped_lock lock(mutex);
  std::shared_ptr<World>& world = worlds[commId.internal];
  if (!world) world = std::make_shared<World>(World{std::vector<ncclComm*>(nranks)});
  if (world->broken || world->ranks.at(rank) != nullptr)
    return misuse("Init with an id that has been used");
  ++world->came;
  *comm = world->ranks[rank] = new ncclComm{world, rank};
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* asyncError) {
  const std::scoped_lock lock(mutex);
  World& world = *comm->world;
  while (!world.broken && (run_collective(world) || run_transfer(*comm))) {
  }
  if (comm->thread != std::this_thread::get_id()) return misuse("another thread");
  comm->settled = comm->calls.empty() && world.came == world.ranks.size();
  *asyncError = comm->settled ? ncclSuccess : world.broken ? death_shows_as.load() : ncclInProgress;
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  if (!comm->settled) return misuse("Finalize");
  note(comm->rank, "Finalize");
  comm->settled = false;
  comm->finalized = true;
  return ncclInProgress;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  comm->settled && comm->finalized ? note(comm->rank, "Destroy") : void(misuse("Destroy"));
  ends_block.wait(true);
  const std::scoped_lock lock(mutex);
  comm->world->ranks[comm->rank] = nullptr;
  comm->world->broken = true;
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  in_group || comm->thread != std::this_thread::get_id() ? void(misuse("Abort"))
                                                         : note(comm->rank, "Abort");
  ends_block.wait(true);
  const std::scoped_lock lock(mutex);
  spoil_peers(*comm);
  comm->world->ranks[comm->rank] = nullptr;
  comm->world->broken = true;
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  return std::exchange(in_group, true) ? misuse("GroupStart") : ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  in_group = false;
  ncclComm* const comm = std::exchange(grouped, nullptr);
  if (comm == nullptr) return ncclSuccess;
  const std::scoped_lock lock(mutex);
  for (Call& call : std::exchange(group, {})) comm->calls.push_back(std::move(call));
  comm->settled = false;
  return ncclInProgress;
}

ncclResult_t ncclAllReduce(const void* sendbuff, void* recvbuff, size_t count,
                           ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t /*stream*/) {
  return add("AllReduce", sendbuff, recvbuff, count, datatype, op, 0, comm);
}

ncclResult_t ncclReduceScatter(const void* sendbuff, void* recvbuff, size_t recvcount,
                               ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                               cudaStream_t /*stream*/) {
  return add("ReduceScatter", sendbuff, recvbuff, recvcount, datatype, op, 0, comm);
}

ncclResult_t ncclReduce(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t /*stream*/) {
  return add("Reduce", sendbuff, recvbuff, count, datatype, op, root, comm);
}

ncclResult_t ncclAllGather(const void* sendbuff, void* recvbuff, size_t sendcount,
                           ncclDataType_t datatype, ncclComm_t comm, cudaStream_t /*stream*/) {
  return add("AllGather", sendbuff, recvbuff, sendcount, datatype, ncclSum, 0, comm);
}

ncclResult_t ncclBroadcast(const void* sendbuff, void* recvbuff, size_t count,
                           ncclDataType_t datatype, int root, ncclComm_t comm,
                           cudaStream_t /*stream*/) {
  return add("Broadcast", sendbuff, recvbuff, count, datatype, ncclSum, root, comm);
}

ncclResult_t ncclSend(const void* sendbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t /*stream*/) {
  return add("Send", sendbuff, nullptr, count, datatype, ncclSum, peer, comm);
}

ncclResult_t ncclRecv(void* recvbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t /*stream*/) {
  return add("Recv", nullptr, recvbuff, count, datatype, ncclSum, peer, comm);
}
