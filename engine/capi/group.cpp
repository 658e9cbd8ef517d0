#include "engine/capi/group.h"

#include <dlfcn.h>

#include <atomic>

#include "base/file.h"
#include "base/text.h"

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
  for (const char* name : {"SGANG_WORLD_SIZE", "WORLD_SIZE", "HOROVOD_SIZE", "OMPI_COMM_WORLD_SIZE",
                           "PMI_SIZE", "SLURM_STEP_NUM_TASKS"}) {
    if (const auto size = get_env(name); size && size != "1") {
      throw InputError(
          "{} is {}, and this process cannot find the others; start it with "
          "`sgang run --framework pytorch`, `sgang submit`, `srun --mpi=pmix` or Open MPI's mpirun",
          name, *size);
    }
  }
}

fs::path library_directory() {
  Dl_info info{};
  ::dladdr(&stop_asked, &info);
  return fs::path(info.dli_fname).parent_path();
}

}  // namespace

Group::Group(int gpu) : gpu_(gpu) {
  if (const auto text = get_env(engine::config_variable)) config_ = engine::decode_config(*text);
  membership_ = connect(*this);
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

void request_stop() {
  stop_asked = true;
  pass_on_stop();
}

}  // namespace sgang::capi
