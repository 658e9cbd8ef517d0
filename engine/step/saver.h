#pragma once

#include <future>

#include "comm/bootstrap/membership.h"
#include "engine/checkpoint/directory.h"
#include "engine/checkpoint/shard.h"
#include "engine/config/config.h"

namespace sgang::engine {

// Writes checkpoints while training goes on. Each rank copies its share of the state and writes it
// in the background; when all have, rank 0 publishes the manifest, in the background too.
class Saver {
 public:
  struct Contents {
    std::vector<checkpoint::Tensor> tensors;
    // This rank's. Over all ranks, each value is there once.
    std::vector<checkpoint::Slice> slices;
    // Empty if the slices are a copy already, which stays as it is until the next start().
    std::function<void(void* to, const void* from, size_t bytes)> copy;
    // A state that has diverged must not replace the checkpoints before it.
    std::function<bool(const checkpoint::Slice&)> sound;
    bool sparing = false;  // the copy is freed once it is written
    // Equal on ranks whose slices fit together.
    uint64_t layout = 0;
  };

  Saver(const Config& config, comm::Membership& membership);

  // Gives up a checkpoint that the last generation left unfinished.
  void begin_generation(comm::Communicator& communicator, uint64_t incarnation);

  // Needs no other rank. No checkpoint may be pending.
  void start(const std::function<Contents()>& take, const checkpoint::Progress& progress);
  // Before the state is changed. The copy is made during the next forward and backward pass, which
  // only read it, so this seldom has to wait.
  void await_copy();
  // The step of the checkpoint that has been started and not yet finished.
  std::optional<uint64_t> pending() const;
  // Whether finish() would have to wait for this rank.
  bool writing() const;
  void await_writing() const {
    if (shard_.valid()) shard_.wait();
  }
  // A collective. False if some rank could not write its shard. With `keep_previous`, the
  // checkpoint before this one stays, however few the job keeps.
  bool finish(bool keep_previous = false);
  // Waits until rank 0 has published. False if it could not.
  bool published();

 private:
  struct Written {
    checkpoint::Shard shard;
    bool ok = false;
    uint64_t layout = 0;
  };

  checkpoint::Directory directory() const { return checkpoint::Directory(config_.checkpoint.dir); }
  checkpoint::Id id_at(uint64_t step) const;
  // Runs `job` after the jobs queued before it.
  void queue(std::function<bool()> job);

  const Config& config_;
  comm::Membership& membership_;
  comm::Communicator* communicator_ = nullptr;
  uint64_t incarnation_ = 0;

  std::optional<checkpoint::Manifest> manifest_;
  uint64_t layout_ = 0;
  std::vector<Written> written_;
  Clock::duration paused_{};
  Floats snapshot_;
  std::future<void> copied_;
  std::future<checkpoint::Shard> shard_;
  std::future<bool> housekeeping_;
};

}  // namespace sgang::engine
