#include "launcher/store/array.h"

#include <algorithm>
#include <set>

#include "base/text.h"
#include "launcher/job/array.h"
#include "launcher/jobfile/consistency.h"
#include "launcher/plan/plan.h"
#include "launcher/store/queue.h"

namespace sgang::store {
namespace {

// arrays/NAME/STAMP is the array's batch script. Only its name is ever read.
fs::path arrays() { return home() / "arrays"; }

void enqueue_array(const spec::Submission& array, const std::vector<Record>& records) {
  const fs::path stamp = records.front().path().filename();
  const fs::path script = arrays() / array.job.name / stamp;
  make_directories(script.parent_path());
  fs::permissions(script.parent_path(), fs::perms::owner_all);
  const std::string stem = records.front().name().substr(0, records.front().name().rfind('_'));
  // Slurm sees no pattern in a path that has a backslash.
  const std::string output =
      jobs().native().find('\\') == std::string::npos
          ? fmt::format("{}_%a/{}/slurm.out", plan::literal_output(jobs() / stem), stamp.native())
          : plan::literal_output(records.front().slurm_output());
  uint64_t id = 0;
  try {
    id = submit_script(array, script, output, jobs() / stem / stamp);
  } catch (const slurm::Refusal&) {
    fs::remove(script);
    throw;
  }
  const std::vector<spec::Submission> tasks = tasks_of(array);
  for (size_t i = 0; i < records.size(); ++i) {
    records[i].save(
        Origin{.slurm_job = id, .sandbox = sandbox_id(), .array_task = tasks[i].job.array_index});
  }
}

}  // namespace

std::vector<spec::Submission> tasks_of(const spec::Submission& submission) {
  const spec::SlurmOption* const array = submission.job.slurm_option("array");
  if (array == nullptr) return {submission};
  std::vector<spec::Submission> tasks;
  for (const uint32_t index : spec::array_indexes(array->value.value_or(""))) {
    tasks.emplace_back(submission).job = spec::array_task(submission.job, index);
  }
  return tasks;
}

std::vector<Record> submit(const spec::Submission& submission) {
  const std::string stamp = Record::new_stamp();
  std::vector<Record> records;
  for (spec::Submission& task : tasks_of(submission)) {
    records.push_back(Record::create(task, {.sandbox = sandbox_id()}, stamp));
  }
  try {
    if (submission.job.slurm_option("array") != nullptr) {
      enqueue_array(submission, records);
    } else {
      enqueue(records.front());
    }
  } catch (const slurm::Refusal&) {
    for (const Record& record : records) record.remove();
    throw;
  }
  return records;
}

Record task_record(const fs::path& array, uint32_t index) {
  return Record(fs::path(fmt::format("{}_{}", array.parent_path().native(), index)) /
                array.filename());
}

std::map<std::string, std::vector<Record>> arrays_named(const std::string& name) {
  if (!spec::is_name(name)) return {};
  const std::vector<std::string> stamps = list_directory(arrays() / name);
  if (stamps.empty()) return {};
  std::map<uint32_t, std::string> tasks;
  for (const std::string& other : list_directory(jobs())) {
    const auto index = to_number<uint32_t>(other.substr(other.rfind('_') + 1));
    if (index && other == spec::array_task({.name = name}, *index).name) tasks[*index] = other;
  }
  std::map<std::string, std::vector<Record>> found;
  for (const auto& [index, task] : tasks) {
    for (const Record& record : Record::all(task)) {
      const std::string stamp = record.path().filename();
      if (std::ranges::binary_search(stamps, stamp)) found[stamp].push_back(record);
    }
  }
  return found;
}

void forget_empty_arrays() {
  const std::vector<std::string> names = list_directory(jobs());
  for (const std::string& array : list_directory(arrays())) {
    std::set<std::string> in_use;
    for (auto task = std::ranges::lower_bound(names, array + "_");
         task != names.end() && task->starts_with(array + "_"); ++task) {
      for (std::string& stamp : list_directory(jobs() / *task)) in_use.insert(std::move(stamp));
    }
    std::error_code ignored;
    for (const std::string& stamp : list_directory(arrays() / array)) {
      if (!stamp.starts_with('.') && !in_use.contains(stamp)) {
        fs::remove(arrays() / array / stamp, ignored);
      }
    }
    fs::remove(arrays() / array, ignored);
  }
}

}  // namespace sgang::store
