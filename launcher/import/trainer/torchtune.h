#pragma once

#include "launcher/import/tree.h"

namespace sgang::import {

struct TuneJob {
  Node runtime;  // its name, which has the model's
  Words usual;   // the runtime's own command
  Words args;    // the TrainJob's
  int nodes = 1;
  int processes = 1;  // on each node
  int gpus = 0;
};

// What Trainer makes of the command `tune run`. Throws InputError.
Words torchtune_command(const TuneJob& job);

}  // namespace sgang::import
