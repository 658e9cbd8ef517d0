#pragma once

// What a job takes from Slurm's configuration when it is submitted.

#include "launcher/job/submission.h"

namespace sgang::cli {

// The site file's `ports`, or else SrunPortRange. These throw slurm::Refusal if slurmctld does
// not answer.
spec::PortRange site_ports();
void fit_to_site(spec::Submission& submission);

}  // namespace sgang::cli
