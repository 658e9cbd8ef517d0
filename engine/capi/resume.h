#pragma once

#include "engine/capi/state.h"
#include "engine/checkpoint/directory.h"
#include "engine/checkpoint/frozen.h"

namespace sgang::capi {

// Rank 0's start in a checkpoint directory: it loads the newest checkpoint, and claims the
// directory.
class Resume {
 public:
  struct Program {
    std::function<void(State&)> describe;
    // Takes the state that has been read.
    std::function<void(const checkpoint::Manifest&)> load;
    bool checks_shapes = false;
  };
  struct Result {
    uint64_t incarnation = 0;
    std::optional<checkpoint::Entry> loaded;
  };

  Resume(Group& group, const engine::Config& config, State& into, Program program)
      : group_(group), config_(config), into_(into), program_(std::move(program)) {}

  Result run();

 private:
  std::optional<checkpoint::Entry> load_newest(const std::vector<checkpoint::Entry>& entries);
  void read_frozen(checkpoint::FrozenReader& reader, State& present);

  Group& group_;
  const engine::Config& config_;
  State& into_;
  Program program_;
  std::vector<checkpoint::FrozenReader> readers_;
};

}  // namespace sgang::capi
