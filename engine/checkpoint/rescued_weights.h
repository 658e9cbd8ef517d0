#pragma once

// The weights in a checkpoint's parts. Each state file is safetensors, and the JSON under "sgang"
// in its metadata says which of its tensors are pieces of larger ones.

#include "base/file.h"
#include "engine/checkpoint/manifest.h"

namespace sgang::checkpoint {

struct RescuedWeights {
  struct Weight {
    Tensor tensor;
    std::string type;  // as safetensors names it
    std::string bytes;
  };

  std::vector<Weight> weights;  // whole, in the order of their names
  // As in a Manifest. An alias of a weight that is absent is left out.
  std::map<std::string, std::string> aliases;
  std::map<std::string, std::string> files;
};

// Holds no other tensor in memory. Throws Damaged, or InputError if the program has said that its
// weights cannot be joined.
RescuedWeights read_rescued_weights(const fs::path& checkpoint, const Manifest& manifest);

// Reads every part, and checks that the weights are whole. Throws Damaged.
void verify_parts(const fs::path& checkpoint, const Manifest& manifest);

}  // namespace sgang::checkpoint
