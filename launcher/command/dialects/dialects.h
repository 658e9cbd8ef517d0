#pragma once

#include "launcher/command/dialects/reader.h"

namespace sgang::spec {

// Each fills in the reader's launcher.
void read_torchrun(LauncherReader& reader);
void read_accelerate(LauncherReader& reader);
void read_deepspeed(LauncherReader& reader);
void read_horovodrun(LauncherReader& reader);
void read_mpirun(LauncherReader& reader);

}  // namespace sgang::spec
