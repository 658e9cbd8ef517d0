#include "launcher/queue/array.h"

#include <algorithm>
#include <set>

#include "base/text.h"
#include "launcher/job/array.h"
#include "launcher/job/job_spec.h"
#include "launcher/plan/plan.h"
#include "launcher/queue/batch_job.h"
#include "launcher/queue/record_access.h"
#include "launcher/queue/state/move.h"

namespace sgang::queue {
namespace {

// arrays/NAME/STAMP is the array's batch script. Only its name is ever read.
fs::path arrays() { return store::home() / "arrays"; }

void enqueue_array(const spec::Submission& array, const std::vector<store::Record>& records) {
  const fs::path stamp = records.front().path().filename();
  const fs::path script = arrays() / array.job.name / stamp;
  make_directories(script.parent_path());
  fs::permissions(script.parent_path(), fs::perms::owner_all);
  const std::string stem = records.front().name().substr(0, records.front().name().rfind('_'));
  // Slurm sees no pattern in a path that has a backslash.
  const std::string output =
      store::jobs().native().find('\\') == std::string::npos
          ? fmt::format("{}_%a/{}/slurm.out", plan::literal_output(store::jobs() / stem),
                        stamp.native())
          : plan::literal_output(records.front().slurm_output());
  uint64_t id = 0;
  try {
    id =
        slurm::Submitter().submit(write_script(array, script, output, store::jobs() / stem / stamp),
                                  [](uint64_t, const slurm::JobInfo&) { return true; });
  } catch (const slurm::Refusal&) {
    fs::remove(script);
    throw;
  }
  const std::vector<spec::Submission> tasks = tasks_of(array);
  try {
    for (size_t i = 0; i < records.size(); ++i) {
      records[i].save(store::Origin{
          .slurm_job = id, .sandbox = store::sandbox_id(), .array_task = tasks[i].job.array_index});
    }
  } catch (const Error&) {
    // No command could find the rest of its tasks.
    slurm::cancel({id});
    throw;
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

std::vector<store::Record> submit(const spec::Submission& submission) {
  const std::string stamp = store::Record::new_stamp();
  std::vector<store::Record> records;
  try {
    for (spec::Submission& task : tasks_of(submission)) {
      records.push_back(store::Record::create(task, {.sandbox = store::sandbox_id()}, stamp));
    }
    if (submission.job.slurm_option("array") != nullptr) {
      enqueue_array(submission, records);
    } else {
      RecordAccess job(records.front());
      submit_batch_job(job, {});
    }
  } catch (const Error&) {
    for (const store::Record& record : records) record.remove();
    throw;
  }
  return records;
}

store::Record task_record(const fs::path& array, uint32_t index) {
  return store::Record(fs::path(fmt::format("{}_{}", array.parent_path().native(), index)) /
                       array.filename());
}

std::map<std::string, std::vector<store::Record>> arrays_named(const std::string& name) {
  if (!spec::is_name(name)) return {};
  const std::vector<std::string> stamps = list_directory(arrays() / name);
  if (stamps.empty()) return {};
  std::map<uint32_t, std::string> tasks;
  for (const std::string& other : list_directory(store::jobs())) {
    const auto index = to_number<uint32_t>(other.substr(other.rfind('_') + 1));
    if (index && other == spec::array_task({.name = name}, *index).name) tasks[*index] = other;
  }
  std::map<std::string, std::vector<store::Record>> found;
  for (const auto& [index, task] : tasks) {
    for (const store::Record& record : store::Record::all(task)) {
      const std::string stamp = record.path().filename();
      if (std::ranges::binary_search(stamps, stamp)) found[stamp].push_back(record);
    }
  }
  return found;
}

void forget_empty_arrays() {
  // The scripts first, since a submission writes its records before its script.
  std::map<std::string, std::vector<std::string>> scripts;
  for (const std::string& array : list_directory(arrays())) {
    scripts[array] = list_directory(arrays() / array);
  }
  const std::vector<std::string> names = list_directory(store::jobs());
  for (const auto& [array, stamps] : scripts) {
    std::set<std::string> in_use;
    for (auto task = std::ranges::lower_bound(names, array + "_");
         task != names.end() && task->starts_with(array + "_"); ++task) {
      for (std::string& stamp : list_directory(store::jobs() / *task))
        in_use.insert(std::move(stamp));
    }
    std::error_code ignored;
    for (const std::string& stamp : stamps) {
      if (!stamp.starts_with('.') && !in_use.contains(stamp)) {
        fs::remove(arrays() / array / stamp, ignored);
      }
    }
    if (in_use.empty()) fs::remove(arrays() / array, ignored);
  }
}

}  // namespace sgang::queue
