#pragma once

// The files of a checkpoint of rescued state. Each is a copy of what an agent held in memory.

#include "base/file.h"
#include "engine/checkpoint/manifest.h"

namespace sgang::checkpoint {

// In checkpoint.dir: where the checkpoints go of a script that did not ask for any.
inline constexpr const char* rescue_folder = ".sgang-rescue";

// Whether it holds tensors. The other parts are notes that only the script reads.
bool is_state_file(const Part& part);

// Copies the first `bytes` of `fd` to a synced file. The descriptor's offset stays as it is.
Part write_part(const fs::path& path, int fd, uint64_t bytes);

// Reads all of it, and returns it at offset 0. Throws Damaged unless it is what `part` says.
Fd open_part(const fs::path& checkpoint, const Part& part);

}  // namespace sgang::checkpoint
