#pragma once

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

 private:
  int gpu_;
  std::optional<engine::Config> config_;
  std::unique_ptr<cuda::Device> device_;
  std::vector<std::shared_ptr<void>> kept_;
  std::unique_ptr<comm::Membership> membership_;
  comm::Communicator* communicator_ = nullptr;
  std::mutex breaking_;  // named operations may end on several threads at once
  std::optional<comm::Broken> broken_;
};

void request_stop();

// These two are in link/, one form of each for each library.

// Null if the process is alone. Its communicators are NamedCommunicators.
std::unique_ptr<comm::Membership> connect(Group& group);
void pass_on_stop();

}  // namespace sgang::capi
