#include "engine/capi/group.h"

#include <dlfcn.h>

#include <atomic>

#include "base/file.h"
#include "base/text.h"
#include "comm/protocol/agent_socket.h"
#include "comm/protocol/variables.h"

namespace sgang::capi {
namespace {

std::atomic<bool> stop_asked = false;

// A group of one needs no network, and every collective in it is done before it starts.
class LoneCommunicator final : public comm::Communicator {
 public:
  const comm::Generation& generation() const override { return generation_; }
  int rank() const override { return 0; }
  comm::Ticket start(const comm::Operation& operation) override {
    if (operation.pairwise() || operation.peer != 0) throw InputError("there is no other rank");
    return {};
  }
  void wait(comm::Ticket) override {}
  size_t wait_any(std::span<const comm::Ticket>) override { return 0; }
  void poll() override {}
  void interrupt(const comm::Broken&) override {}
  std::string transport(int) override { return "none"; }

 private:
  comm::Generation generation_{1, {{1, "rank-0", ""}}};
};

class Alone final : public comm::Membership {
 public:
  comm::Communicator* join(const std::string&) override { return &communicator_; }
  void leave() override {}
  bool supervised() const override { return false; }
  bool stop_requested() const override { return stop_asked; }
  bool regroup_requested() const override { return false; }
  void report(const protocol::Message&) override {}

 private:
  comm::NamedCommunicator communicator_{std::make_unique<LoneCommunicator>(), {}};
};

// Each of several processes would otherwise train by itself, and overwrite the others' work.
void require_no_company() {
  if (const auto name = variable_of_other_size("1", {"SGANG_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"})) {
    throw InputError(
        "{} is {}, and this process cannot find the others; start it with "
        "`sgang run --framework pytorch`, `sgang submit`, `srun --mpi=pmix` or Open MPI's mpirun",
        *name, get_env(name->c_str()).value_or(""));
  }
}

bool has_initialized_mpi() {
  const auto ask = reinterpret_cast<int (*)(int*)>(::dlsym(RTLD_DEFAULT, "MPI_Initialized"));
  int initialized = 0;
  return ask != nullptr && ask(&initialized) == 0 && initialized != 0;
}

fs::path library_directory() {
  Dl_info info{};
  ::dladdr(&stop_asked, &info);
  return fs::path(info.dli_fname).parent_path();
}

}  // namespace

std::optional<std::string> variable_of_other_size(const std::string& size,
                                                  std::initializer_list<const char*> more) {
  std::vector<const char*> names(more);
  names.insert(names.end(), {"WORLD_SIZE", "HOROVOD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"});
  for (const char* name : names) {
    if (const auto value = get_env(name); value && value != "1" && value != size) return name;
  }
  return std::nullopt;
}

Group::Group(int gpu) : gpu_(gpu) {
  if (const auto text = get_env(engine::config_variable)) config_ = engine::decode_config(*text);
  Connection connection = connect(*this);
  membership_ = std::move(connection.membership);
  has_line_ = connection.has_line;
  joins_late_ = has_line_ && get_env(protocol::variables::joins_late);
  if (get_env("TORCHELASTIC_RUN_ID") && !get_env(protocol::variables::replaced_launcher))
    require_restart("torchrun has started the program");
  if (!membership_) {
    require_no_company();
    membership_ = std::make_unique<Alone>();
  }
  communicator_ = membership_->join("");
}

cuda::Device& Group::device() {
  if (gpu_ < 0) throw InputError("a buffer is on a GPU, and the group was opened without one");
  if (!device_) device_ = cuda::open_device(library_directory() / "sgang/libsgang_cuda.so", gpu_);
  return *device_;
}

comm::Buffer Group::buffer(const sgang_buffer* given) {
  if (given == nullptr || (given->data == nullptr && given->count != 0))
    throw InputError("a buffer is null");
  if (given->type < SGANG_BYTE || given->type > SGANG_FLOAT64)
    throw InputError("{} is not a type", given->type);
  if (given->on_gpu != 0 && gpu_ < 0) device();
  return {given->data, given->count, static_cast<comm::DataType>(given->type),
          given->on_gpu != 0 ? comm::Memory::device : comm::Memory::host};
}

comm::Communicator& Group::communicator() const {
  if (dismissed()) throw InputError("this rank has left the job");
  return *communicator_;
}

comm::NamedCommunicator& Group::named() const {
  return dynamic_cast<comm::NamedCommunicator&>(communicator());
}

void Group::throw_if_broken() {
  const std::scoped_lock lock(breaking_);
  if (broken_) throw comm::Broken(*broken_);
}

bool Group::rejoin(const std::function<comm::Communicator*()>& join) {
  communicator_ = nullptr;
  communicator_ = join();
  broken_.reset();
  kept_.clear();
  return !dismissed();
}

bool Group::recovers_in_place() const {
  return declared_ ? membership_->supervised()
                   : has_line_ && !restart_required_ && !has_initialized_mpi();
}

void Group::require_restart(std::string_view cause) {
  if (!restart_required_.exchange(true)) restart_cause_ = cause;
}

bool Group::declare() {
  if (has_initialized_mpi()) require_restart("the program has initialized MPI");
  if (!has_line_)
    require_restart(
        "an earlier process of the rank has used sgang, or another launcher has started this one");
  const bool first = !std::exchange(declared_, true);
  // A replacement would join the others from the program's first run, whichever they are in.
  const bool in_place = first && !restart_required_;
  // The job's keys show that the user expects better. If they choose MPI, the supervisor tells.
  if (first && !in_place && config_ && !dismissed() && communicator_->rank() == 0 &&
      get_env(engine::collectives_variable) != "mpi")
    log_line(fmt::format("sgang: a death will restart every rank, since {}", restart_cause_));
  membership_->report(
      protocol::Declare{in_place ? protocol::Recovery::in_place : protocol::Recovery::restart});
  return first;
}

void Group::report_failure(const std::string& reason) {
  if (has_line_) return membership_->report(protocol::Failed{reason});
  protocol::report_failure_to_agent(reason);
}

void request_stop() {
  stop_asked = true;
  pass_on_stop();
}

}  // namespace sgang::capi
