#include "comm/mpi/backend.h"

#define OMPI_SKIP_MPICXX
#include <mpi.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <deque>
#include <numeric>

#include "base/memory.h"
#include "comm/core/address_book.h"
#include "comm/core/library.h"
#include "comm/core/shared_object.h"
#include "comm/core/signature.h"

namespace sgang::comm {
namespace {

// MPI counts in ints, and some of its algorithms count bytes in them.
constexpr size_t most_bytes = size_t{256} << 20;

template <DataType Type, Reduction How>
void reduce_for_mpi(void* from, void* into, int* count, MPI_Datatype* /*type*/) {
  reduce(into, from, *count, Type, How);
}

struct Mpi {
  // Global, since Open MPI's own components look for its symbols.
  SharedObject object{"libmpi.so.40", RTLD_GLOBAL,
                      "load Open MPI's module, or set LD_LIBRARY_PATH"};
  SGANG_IMPORT(MPI_Init_thread);
  SGANG_IMPORT(MPI_Initialized);
  SGANG_IMPORT(MPI_Finalize);
  SGANG_IMPORT(MPI_Finalized);
  SGANG_IMPORT(MPI_Error_string);
  SGANG_IMPORT(MPI_Comm_rank);
  SGANG_IMPORT(MPI_Comm_size);
  SGANG_IMPORT(MPI_Comm_group);
  SGANG_IMPORT(MPI_Comm_create_group);
  SGANG_IMPORT(MPI_Comm_free);
  SGANG_IMPORT(MPI_Group_incl);
  SGANG_IMPORT(MPI_Group_free);
  SGANG_IMPORT(MPI_Op_create);
  SGANG_IMPORT(MPI_Iallreduce);
  SGANG_IMPORT(MPI_Ireduce);
  SGANG_IMPORT(MPI_Iallgatherv);
  SGANG_IMPORT(MPI_Ibcast);
  SGANG_IMPORT(MPI_Isend);
  SGANG_IMPORT(MPI_Irecv);
  SGANG_IMPORT(MPI_Test);
  SGANG_IMPORT(MPI_Comm_set_errhandler);

  // Open MPI's constants are the addresses of its variables.
  MPI_Comm world = object.find<MPI_Comm>("ompi_mpi_comm_world");
  std::array<MPI_Datatype, 7> types{type("uint8_t"),  type("int32_t"),  type("int64_t"),
                                    type("uint16_t"), type("uint16_t"), type("float"),
                                    type("double")};
  // By type and reduction.
  std::array<std::array<MPI_Op, 3>, 7> operators{};

  // An operation was given up. MPI would go on with it, in freed memory, if it were called again.
  bool spoiled = false;
  pid_t owner = 0;  // the process in which this back end has initialized it

  MPI_Datatype type(const std::string& name) const {
    return object.find<MPI_Datatype>(("ompi_mpi_" + name).c_str());
  }

  // The program may have finalized it.
  bool may_be_called() const {
    int finalized = 0;
    return !spoiled && MPI_Finalized(&finalized) == MPI_SUCCESS && finalized == 0;
  }

  void check(int status) const {
    if (status == MPI_SUCCESS) return;
    std::array<char, MPI_MAX_ERROR_STRING> text{};
    int length = 0;
    MPI_Error_string(status, text.data(), &length);
    throw Broken(std::nullopt, std::string("MPI failed: ") + text.data());
  }

  // MPI knows no 16-bit numbers.
  template <DataType Type>
  void add_own_operators() {
    const std::array<MPI_User_function*, 3> functions{reduce_for_mpi<Type, Reduction::sum>,
                                                      reduce_for_mpi<Type, Reduction::min>,
                                                      reduce_for_mpi<Type, Reduction::max>};
    for (size_t i = 0; i < functions.size(); ++i) {
      check(MPI_Op_create(functions[i], 1, &operators[static_cast<size_t>(Type)][i]));
    }
  }

  void make_operators() {
    operators.fill({object.find<MPI_Op>("ompi_mpi_op_sum"), object.find<MPI_Op>("ompi_mpi_op_min"),
                    object.find<MPI_Op>("ompi_mpi_op_max")});
    add_own_operators<DataType::float16>();
    add_own_operators<DataType::bfloat16>();
    // Its vector code saturates a sum of bytes, where the others wrap.
    add_own_operators<DataType::byte>();
  }
};

Mpi& mpi() {
  static Mpi loaded;
  return loaded;
}

class MpiLibrary final : public Library {
 public:
  MpiLibrary(const Generation& generation, int rank)
      : rank_(rank), size_(static_cast<int>(generation.members.size())) {
    std::vector<int> ranks;
    std::vector<int> everyone(size_);
    std::iota(everyone.begin(), everyone.end(), 0);
    for (const std::string& address : addresses_of(generation, everyone))
      ranks.push_back(std::stoi(address));
    MPI_Group all = nullptr;
    MPI_Group chosen = nullptr;
    mpi_.check(mpi_.MPI_Comm_group(mpi_.world, &all));
    mpi_.check(mpi_.MPI_Group_incl(all, size_, ranks.data(), &chosen));
    mpi_.check(mpi_.MPI_Comm_create_group(mpi_.world, chosen,
                                          static_cast<int>(generation.number % 32767), &comm_));
    mpi_.MPI_Comm_set_errhandler(comm_, mpi_.object.find<MPI_Errhandler>("ompi_mpi_errors_return"));
    mpi_.MPI_Group_free(&chosen);
    mpi_.MPI_Group_free(&all);
  }
  ~MpiLibrary() override {
    if (mpi_.may_be_called()) mpi_.MPI_Comm_free(&comm_);
  }

  std::string name() const override { return "mpi"; }

  void issue(std::span<const Operation> operations) override {
    for (const Operation& operation : operations) {
      const Buffer& buffer = operation.buffer;
      if (buffer.memory != Memory::host) throw Error("the MPI back end takes host memory");
      if (operation.verb == Verb::allgather && buffer.bytes() <= most_bytes) {
        gather(buffer);
      } else if (operation.verb == Verb::allgather || operation.verb == Verb::reduce_scatter) {
        for (int owner = 0; owner < size_; ++owner) {
          const Share part = share_of(buffer.count, size_, owner);
          in_pieces(operation, buffer.part(part.first, part.count), owner);
        }
      } else {
        in_pieces(operation, buffer, operation.peer);
      }
    }
  }

  bool finished() override {
    while (!requests_.empty()) {
      int done = 0;
      MPI_Status status{};
      const int result = mpi_.MPI_Test(&requests_.front().handle, &done, &status);
      if (done == 0 && result == MPI_SUCCESS) return false;
      const auto [handle, operation, tag] = requests_.front();
      requests_.pop_front();
      if (operation.verb == Verb::receive && status.MPI_TAG != tag) {
        throw Disagreement("the ranks disagree: rank {} expected {}, and rank {} sent another",
                           rank_, describe(signature_of(operation)), operation.peer);
      }
      mpi_.check(result);
    }
    return true;
  }

  // MPI cannot cancel a collective.
  void abort() override { mpi_.spoiled |= !requests_.empty(); }

 private:
  struct Request {
    MPI_Request handle = nullptr;
    Operation operation;
    int tag = 0;
  };

  void gather(const Buffer& buffer) {
    counts_.clear();
    offsets_.clear();
    for (int owner = 0; owner < size_; ++owner) {
      const Share part = share_of(buffer.count, size_, owner);
      counts_.push_back(static_cast<int>(part.count));
      offsets_.push_back(static_cast<int>(part.first));
    }
    MPI_Datatype type = mpi_.types[static_cast<size_t>(buffer.type)];
    mpi_.check(mpi_.MPI_Iallgatherv(MPI_IN_PLACE, 0, type, buffer.data, counts_.data(),
                                    offsets_.data(), type, comm_,
                                    &requests_.emplace_back().handle));
  }

  void in_pieces(const Operation& operation, const Buffer& buffer, int peer) {
    const auto kind = static_cast<size_t>(buffer.type);
    MPI_Datatype type = mpi_.types[kind];
    MPI_Op how = mpi_.operators[kind][static_cast<size_t>(operation.reduction)];
    const size_t most = most_bytes / size_of(buffer.type);
    // The least that MPI allows for tags is 15 bits.
    const auto tag = static_cast<int>(static_cast<uint64_t>(signature_of(operation)) % 32749);
    for (size_t first = 0; first < buffer.count || (first == 0 && operation.pairwise());
         first += most) {
      void* const data = buffer.part(first, 0).data;
      const auto count = static_cast<int>(std::min(most, buffer.count - first));
      MPI_Request* const request =
          &requests_.emplace_back(Request{.operation = operation, .tag = tag}).handle;
      const Verb verb = operation.verb;
      if (verb == Verb::allreduce) {
        mpi_.check(mpi_.MPI_Iallreduce(MPI_IN_PLACE, data, count, type, how, comm_, request));
      } else if (verb == Verb::reduce_scatter) {
        mpi_.check(mpi_.MPI_Ireduce(peer == rank_ ? MPI_IN_PLACE : data,
                                    peer == rank_ ? data : nullptr, count, type, how, peer, comm_,
                                    request));
      } else if (verb == Verb::send) {
        mpi_.check(mpi_.MPI_Isend(data, count, type, peer, tag, comm_, request));
      } else if (verb == Verb::receive) {
        mpi_.check(mpi_.MPI_Irecv(data, count, type, peer, MPI_ANY_TAG, comm_, request));
      } else {
        mpi_.check(mpi_.MPI_Ibcast(data, count, type, peer, comm_, request));
      }
    }
  }

  Mpi& mpi_ = mpi();
  int rank_;
  int size_;
  MPI_Comm comm_ = nullptr;
  std::deque<Request> requests_;
  std::vector<int> counts_;
  std::vector<int> offsets_;
};

class MpiEndpoint final : public Endpoint {
 public:
  std::string address() const override { return std::to_string(mpi_world().second - 1); }

  std::unique_ptr<Communicator> connect(Generation generation, MemberId self) override {
    const int rank = rank_of(generation, self);
    auto library = std::make_unique<MpiLibrary>(generation, rank);
    return make_communicator(std::move(library), std::move(generation), rank);
  }
};

// Slurm ends a step in which a task leaves without this, and it waits for all the ranks. So a rank
// that fails must go without it, since the others may be waiting for that rank in a collective.
void finalize_after_success(int status, void* /*unused*/) {
  const bool succeeded = status == 0 || status == exit_resumable;
  if (succeeded && mpi().owner == ::getpid() && mpi().may_be_called()) mpi().MPI_Finalize();
}

class MpiBackend final : public Backend {
 public:
  MpiBackend() {
    int initialized = 0;
    mpi().check(mpi().MPI_Initialized(&initialized));
    if (initialized == 0) {
      int provided = 0;
      mpi().check(mpi().MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided));
      mpi().owner = ::getpid();
      ::on_exit(finalize_after_success, nullptr);
    }
    mpi().make_operators();
  }

  std::unique_ptr<Endpoint> open() override {
    if (mpi().spoiled) throw Error("MPI cannot go on after an operation was given up");
    return std::make_unique<MpiEndpoint>();
  }
};

}  // namespace

std::unique_ptr<Backend> make_mpi_backend() { return std::make_unique<MpiBackend>(); }

std::pair<Generation, MemberId> mpi_world() {
  int rank = 0;
  int size = 0;
  mpi().check(mpi().MPI_Comm_rank(mpi().world, &rank));
  mpi().check(mpi().MPI_Comm_size(mpi().world, &size));
  Generation generation{.number = 1};
  for (int i = 0; i < size; ++i) {
    generation.members.push_back({i + MemberId{1}, fmt::format("rank-{}", i), std::to_string(i)});
  }
  return {generation, rank + 1};
}

}  // namespace sgang::comm
