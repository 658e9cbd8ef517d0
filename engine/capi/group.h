#pragma once

#include <atomic>
#include <functional>
#include <mutex>

#include "comm/bootstrap/membership.h"
#include "comm/core/named.h"
#include "engine/capi/sgang.h"
#include "engine/config/config.h"

namespace sgang::capi {

class Group {
 public:
  explicit Group(int gpu);

  // Opened when it is first wanted. Throws InputError if the group was given none.
  cuda::Device& device();
  comm::Buffer buffer(const sgang_buffer* given);
  // Keeps what a broken generation may still be reading.
  void keep(std::shared_ptr<void> memory) { kept_.push_back(std::move(memory)); }

  // Runs operations for the program, and remembers their end, for its run to act on.
  template <typename Work>
  void operate(const Work& work) {
    try {
      work();
    } catch (const comm::Broken& error) {
      const std::scoped_lock lock(breaking_);
      broken_ = error;
      throw;
    }
  }
  const std::optional<comm::Broken>& broken() const { return broken_; }
  void throw_if_broken();

  int gpu() const { return gpu_; }
  // As the job file has it, if there is one.
  const std::optional<engine::Config>& config() const { return config_; }
  comm::Membership& membership() const { return *membership_; }
  // Throws InputError once this rank has been dismissed.
  comm::Communicator& communicator() const;
  comm::NamedCommunicator& named() const;
  bool dismissed() const { return communicator_ == nullptr; }
  // False if this rank is no longer needed.
  bool rejoin(const std::function<comm::Communicator*()>& join);

  // Whether a run goes on in place after a death: the present one, or one that is joined now.
  bool recovers_in_place() const;
  // For what a replacement, which starts at the program's first line, could not do again while the
  // others train. It counts only before the first run is joined. Any thread may call it.
  void require_restart(std::string_view cause);
  void note_collective() {
    if (!restart_required_) require_restart("the program has run collectives before its run");
  }
  // Tells the supervisor what the run that is about to be joined can survive.
  // Returns whether it is the first time.
  bool declare();
  // Whether the other ranks may be in a run, where they take part in nothing else.
  bool may_be_training() const { return joins_late_ || declared_; }
  // An error that a restart would not cure.
  void report_failure(const std::string& reason);

 private:
  int gpu_;
  std::optional<engine::Config> config_;
  std::unique_ptr<cuda::Device> device_;
  std::vector<std::shared_ptr<void>> kept_;
  std::unique_ptr<comm::Membership> membership_;
  comm::Communicator* communicator_ = nullptr;
  std::mutex breaking_;  // named operations may end on several threads at once
  std::optional<comm::Broken> broken_;

  bool has_line_ = false;  // to the supervisor
  bool joins_late_ = false;
  bool declared_ = false;
  std::atomic<bool> restart_required_ = false;
  std::string restart_cause_;  // written by whoever sets restart_required_
};

void request_stop();

// A variable by which a launcher has said that there are several processes, and not `size` of them.
std::optional<std::string> variable_of_other_size(const std::string& size,
                                                  std::initializer_list<const char*> more = {});

// The rest is in link/, one form for each library.

struct Connection {
  // Null if the process is alone. Its communicators are NamedCommunicators.
  std::unique_ptr<comm::Membership> membership;
  bool has_line = false;  // to the supervisor
};
Connection connect(Group& group);
void pass_on_stop();

}  // namespace sgang::capi
