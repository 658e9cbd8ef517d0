#pragma once

#include <array>
#include <future>
#include <mutex>

#include "comm/bootstrap/membership.h"
#include "engine/checkpoint/directory.h"
#include "engine/checkpoint/retention.h"
#include "engine/checkpoint/shard.h"
#include "engine/config/config.h"
#include "engine/step/failed_saves.h"
#include "engine/step/frozen_store.h"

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
    // Only rank 0's count.
    FrozenStore::Snapshot frozen;
    std::map<std::string, std::string> aliases;
  };

  // Which older checkpoints stay when one is published, however few the job keeps.
  enum class Keep : uint8_t { as_configured, previous, all };

  // The run goes on without a `periodic` checkpoint, and loses its steps without a `needed` one.
  enum class Need : uint8_t { periodic, needed };

  Saver(const Config& config, comm::Membership& membership);

  // Gives up a checkpoint that the last generation left unfinished.
  void begin_generation(comm::Communicator& communicator, uint64_t incarnation);

  // Needs no other rank. No checkpoint may be pending.
  void start(const std::function<Contents()>& take, const checkpoint::Progress& progress,
             Need need);
  // Before the state is changed. The copy is made during the next forward and backward pass, which
  // only read it, so this seldom has to wait.
  void await_copy();
  // The step of the checkpoint that has been started and not yet finished.
  std::optional<uint64_t> pending() const;
  // The run has come to depend on that one.
  void need_pending() { need_ = Need::needed; }
  // Whether finish() would have to wait for this rank.
  bool writing() const;
  void await_writing() const {
    if (shard_.valid()) shard_.wait();
  }
  // A collective. False if some rank could not write its shard.
  bool finish(Keep keep = Keep::as_configured);
  // In place of finish(), for ranks that are all about to exit. They meet in the checkpoint's
  // directory and give up after a while, so a rank that does not come blocks nobody.
  void finish_through_files();
  // In place of finish(), on every rank: the pending checkpoint is never published.
  void discard();
  // Waits until rank 0 has published. False if it could not.
  bool published();
  // Why the last checkpoint that failed did so.
  std::string failure() const;
  // On rank 0: how many have failed in a row, if that is too many to train on.
  std::optional<int> too_many_failures() const;

  FrozenStore& frozen() { return frozen_; }
  checkpoint::Id id_at(uint64_t step, checkpoint::Phase phase = checkpoint::Phase::regular) const;
  // Writes and publishes a copy of the whole state, from any thread. False, after a warning, if it
  // could not.
  bool save_alone(const checkpoint::Id& id, const checkpoint::Progress& progress,
                  const Contents& contents, Keep keep, Clock::duration paused);

 private:
  struct Written {
    checkpoint::Shard shard;
    bool ok = false;
    uint64_t layout = 0;
    std::array<char, 512> cause{};  // if it is not ok
  };

  checkpoint::Directory directory() const { return checkpoint::Directory(config_.checkpoint.dir); }
  // Runs `job` after the jobs queued before it.
  void queue(std::function<bool()> job);
  checkpoint::Manifest manifest_of(const Contents& contents,
                                   const checkpoint::Progress& progress) const;
  checkpoint::Shard write(const fs::path& checkpoint, int rank, const Contents& contents,
                          Need need);
  // Runs `work`, which writes in the directory, and waits out an outage.
  void persist(Need need, const std::function<void()>& work) const;
  void failed(Clock::time_point began, const std::string& cause);
  Written await_own_shard();
  // Whether `written_` makes a checkpoint, which rank 0 then publishes in the background.
  bool publish_pending(Keep keep);
  // Throws InputError if no later checkpoint could be published either.
  void publish(const checkpoint::Id& id, const checkpoint::Manifest& manifest,
               const FrozenStore::Snapshot& frozen, Keep keep, Need need, Clock::duration paused);

  const Config& config_;
  comm::Membership& membership_;
  comm::Communicator* communicator_ = nullptr;
  uint64_t incarnation_ = 0;

  mutable std::mutex failures_mutex_;  // guards the next two
  FailedSaves failures_;
  std::string failure_;

  FrozenStore frozen_;
  Need need_ = Need::periodic;
  Clock::time_point started_;
  std::optional<checkpoint::Manifest> manifest_;
  FrozenStore::Snapshot pending_frozen_;
  uint64_t layout_ = 0;
  std::vector<Written> written_;
  Clock::duration paused_{};
  Floats snapshot_;
  std::future<void> copied_;
  std::future<checkpoint::Shard> shard_;

  std::mutex directory_mutex_;       // held by whichever thread publishes or removes checkpoints
  checkpoint::Id newest_;            // that this rank has published; under that mutex
  checkpoint::Retention retention_;  // the same
  std::future<bool> housekeeping_;
};

}  // namespace sgang::engine
