#pragma once

// What became of a job whose supervisor could not say.

#include "launcher/store/record.h"

namespace sgang::store {

// The end of what Slurm has printed for the job, unless it has printed nothing since that time.
std::string slurm_parting_words(const Record& record, int64_t since_ms);

// Ends the status of a job that has no supervisor and is not in the queue. Without Slurm's last
// word it goes by what Slurm printed in the job's output.
void settle_unsupervised(const Record& record, const Origin& origin,
                         const std::optional<LastWord>& word, Status& status);

}  // namespace sgang::store
