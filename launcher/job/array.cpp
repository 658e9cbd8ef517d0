#include "launcher/job/array.h"

#include <set>

#include "base/error.h"
#include "base/text.h"

namespace sgang::spec {

std::vector<uint32_t> array_indexes(std::string_view value) {
  constexpr uint32_t highest = 4'000'000;  // Slurm's own
  const size_t percent = value.find('%');
  if (percent != std::string::npos && !to_number<uint32_t>(value.substr(percent + 1))) return {};
  std::set<uint32_t> indexes;
  size_t named = 0;
  for (const std::string& part : split(value.substr(0, percent), ',')) {
    const std::vector<std::string> stepped = split(part, ':');
    const std::vector<std::string> ends = split(stepped[0], '-');
    const auto first = to_number<uint32_t>(ends.front());
    const auto last = to_number<uint32_t>(ends.back());
    const auto step = stepped.size() > 1 ? to_number<uint32_t>(stepped[1]) : 1;
    if (stepped.size() > ends.size() || ends.size() > 2 || !first || !last || !step || *step == 0 ||
        *first > *last || *last > highest || *step > highest) {
      return {};
    }
    for (uint32_t index = *first; index <= *last; index += *step) {
      if (++named > most_array_tasks) return {};
      indexes.insert(index);
    }
  }
  return {indexes.begin(), indexes.end()};
}

JobSpec array_task(JobSpec job, uint32_t index) {
  if (job.array_index) return job;
  job.array_index = index;
  // A name is at most 64 long.
  job.name = fmt::format("{}_{}", job.name.substr(0, 56), index);
  std::erase_if(job.slurm, [](const SlurmOption& option) { return option.name == "array"; });
  if (job.checkpoint.dir.find("${SLURM_ARRAY_TASK_ID") == std::string::npos) {
    job.checkpoint.dir += fmt::format("/{}", index);
  }
  return job;
}

}  // namespace sgang::spec
