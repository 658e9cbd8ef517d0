#pragma once

#include <map>

#include "base/file.h"
#include "launcher/import/arena/flags.h"

namespace sgang::import {

// A job file's tree, in which claims are still only names. Relative paths start at `directory`.
// Throws InputError, naming the flag.
Node translate_arena(ArenaLine& line, const fs::path& directory, Warnings& warnings);

// code.cpp. Those of --env that are for git-sync or rsync, and not for the job.
using SyncVariables = std::map<std::string, Node>;
void add_synced_code(Node& job, ArenaLine& line, SyncVariables variables, Warnings& warnings);

}  // namespace sgang::import
