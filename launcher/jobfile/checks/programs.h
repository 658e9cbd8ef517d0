#pragma once

// What follows for a job from the programs that it runs: their launchers and their framework.

#include "launcher/command/launchers.h"
#include "launcher/jobfile/job_file.h"

namespace sgang::spec {

std::vector<Launcher> launchers_in(const Command& command);

// Takes the framework, and the counts that the role leaves open, from the launchers in its command.
// True if that gave the number of replicas.
bool take_from_launcher(JobFile& file, Role& role, const std::vector<Launcher>& launchers);

// Once the roles are complete: checks them against the framework, and settles `success`.
void complete_program(JobFile& file);

}  // namespace sgang::spec
