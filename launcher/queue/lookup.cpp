#include "launcher/queue/lookup.h"

#include <algorithm>
#include <ranges>

#include "base/text.h"
#include "launcher/queue/array.h"
#include "launcher/queue/batch_job.h"
#include "launcher/queue/observer.h"
#include "launcher/slurm/config.h"

namespace sgang::queue {
namespace {

// Every submission of that name, each as a job of its own, newest first.
std::vector<Job> submissions_named(const std::string& name) {
  std::vector<Job> found;
  for (const store::Record& record : store::Record::all(name)) {
    found.push_back({name, record.path().filename(), record.owner(), false, {record}});
  }
  for (auto& [stamp, tasks] : arrays_named(name)) {
    found.push_back({name, stamp, tasks.front().owner(), true, std::move(tasks)});
  }
  std::ranges::sort(found, std::greater(), &Job::stamp);
  return found;
}

// One for each owner, newest first.
std::vector<Job> by_owner(std::vector<Job> submissions) {
  std::vector<Job> merged;
  for (Job& submission : submissions) {
    const auto same = std::ranges::find_if(
        merged, [&](const Job& job) { return job.owner.same_as(submission.owner); });
    if (same == merged.end()) {
      merged.push_back(std::move(submission));
    } else {
      std::ranges::move(submission.records, std::back_inserter(same->earlier));
    }
  }
  return merged;
}

Job by_full_name(const std::string& given) {
  const fs::path path = fs::path(given + "/").lexically_normal().parent_path();
  const std::string stamp = path.filename();
  std::vector<Job> submissions = submissions_named(path.parent_path().filename());
  const auto named = std::ranges::find(submissions, stamp, &Job::stamp);
  if (named == submissions.end()) {
    throw InputError("there is no record {} in {}", quote(given), store::jobs().native());
  }
  // The latest submission stands for the whole job, and an earlier one only for itself.
  for (Job& job : by_owner(submissions)) {
    if (job.stamp == stamp) return std::move(job);
  }
  return *named;
}

[[noreturn]] void refuse_unknown(const std::string& name) {
  const auto near = nearest(name, list_directory(store::jobs()));
  throw InputError("there is no job named {} in {}{}", quote(name), store::home().native(),
                   near ? fmt::format("; did you mean \"{}\"?", *near) : "");
}

std::string listed(const std::vector<Job>& some) {
  constexpr size_t most = 10;
  std::string lines;
  for (const Job& job : some | std::views::take(most)) {
    lines += fmt::format("\n  {}  of {}", job.full_name(), job.owner.text());
    if (std::error_code ignored; !fs::exists(job.owner.project, ignored)) {
      lines += ", which is gone; `sgang adopt` follows a project that has moved";
    }
  }
  return some.size() > most ? lines + fmt::format("\n  and {} more", some.size() - most) : lines;
}

// A sandbox cannot be entered again, so its jobs can be deleted from any cluster.
bool ran_in_sandbox(const store::Record& record) {
  try {
    return !record.origin().sandbox.empty();
  } catch (const Error&) {
    return false;
  }
}

// While slurmctld does not answer, a job of any cluster would pass for this one's.
void require_known_cluster(const store::Record& record) {
  if (record.owner().cluster.empty() || ran_in_sandbox(record)) return;
  try {
    slurm::cluster_name();
  } catch (const slurm::Refusal& refusal) {
    throw Error("Slurm cannot be asked whether {} is this cluster's: {}", record.id(),
                refusal.what());
  }
}

bool is_here(const store::Owner& owner) {
  const std::string folder = store::this_folder();
  return !folder.empty() && (owner.project == folder || owner.submitted_from == folder);
}

// A job's own ranks may name it from any folder.
bool runs_this_process(const Job& job) {
  const auto current = slurm::current_job();
  return current && job.owner.on(store::this_cluster()) && !job.is_array &&
         get_env("SGANG_JOB_NAME") == job.name && batch_job(job.records[0].origin()) == current;
}

// The jobs of this folder, or else those of the innermost project that contains it.
std::vector<Job> nearby(const std::vector<Job>& all, bool from_inside) {
  std::vector<Job> found;
  std::ranges::copy_if(all, std::back_inserter(found), runs_this_process);
  if (!found.empty()) return found;
  std::ranges::copy_if(all, std::back_inserter(found),
                       [](const Job& job) { return is_here(job.owner); });
  for (fs::path above = store::this_folder();
       from_inside && found.empty() && above.has_relative_path();) {
    above = above.parent_path();
    std::ranges::copy_if(all, std::back_inserter(found),
                         [&](const Job& job) { return job.owner.project == above; });
  }
  if (!from_inside || !found.empty()) return found;
  // An older record does not say where it was submitted. That is nearly always above its project.
  std::ranges::copy_if(all, std::back_inserter(found), [](const Job& job) {
    return job.owner.submitted_from.empty() &&
           job.owner.project.starts_with(store::this_folder() + "/");
  });
  return found;
}

std::vector<Job> on_this_cluster(std::vector<Job> some, bool or_in_sandbox) {
  const auto any_cluster = [](const Job& job) { return job.owner.cluster.empty(); };
  const auto in_sandbox = [](const Job& job) { return ran_in_sandbox(job.records[0]); };
  if (std::ranges::all_of(some, any_cluster)) return some;
  const auto away = [cluster = store::this_cluster()](const Job& job) {
    return !job.owner.on(cluster);
  };
  const bool none_here = or_in_sandbox && std::ranges::all_of(some, away);
  std::erase_if(some, [&](const Job& job) { return none_here ? !in_sandbox(job) : away(job); });
  return some;
}

bool is_live(const Job& job) {
  std::vector<std::string> unreadable;
  return std::ranges::any_of(
      Observer().observe(job.records, &unreadable),
      [](const Observed& seen) { return !store::has_ended(seen.status.state); });
}

std::vector<Job> to_read(const std::vector<Job>& all) {
  if (all.size() == 1) return all;
  std::vector<Job> near = nearby(all, true);
  if (near.empty()) near = all;
  const std::vector<Job> local = on_this_cluster(near, false);
  return {local.empty() ? near.front() : local.front()};
}

std::vector<Job> to_cancel(const std::vector<Job>& all) {
  if (all.size() == 1) return all;
  const std::vector<Job> local = on_this_cluster(all, true);
  // A project that has a job of that name never means another's.
  std::vector<Job> candidates = nearby(local, true);
  if (candidates.empty()) candidates = local;
  std::vector<Job> live;
  std::ranges::copy_if(candidates, std::back_inserter(live), is_live);
  return live.empty() && !candidates.empty() ? std::vector{candidates.front()} : live;
}

bool ran_other_command(const store::Record& record) {
  try {
    return record.origin().foreground && record.submission().other_command;
  } catch (const Error&) {
    return false;  // The command that reads it will say why.
  }
}

// Once `sgang run FILE -- COMMAND` has ended, the name means the file's own job again.
void pass_over_other_commands(Job& job) {
  if (job.is_array || job.earlier.empty() || !ran_other_command(job.records[0])) return;
  const auto own = std::ranges::find_if_not(job.earlier, ran_other_command);
  if (own == job.earlier.end() || own->name() != job.name || is_live(job)) return;
  job.note += fmt::format("{}another command has been run from its file since, as {}",
                          job.note.empty() ? "" : "\n", job.full_name());
  job.stamp = own->path().filename();
  job.records = {*own};
  job.earlier.erase(job.earlier.begin(), std::next(own));
}

}  // namespace

const store::Record& Job::only_record() const {
  if (!is_array) return records.front();
  throw InputError("{} is an array; name one of its tasks, such as {}", name, records[0].name());
}

Job find_job(const std::string& name, Purpose purpose) {
  if (name.find('/') != std::string::npos) return by_full_name(name);
  const std::vector<Job> all = by_owner(submissions_named(name));
  if (all.empty()) refuse_unknown(name);
  const std::vector<Job> meant =
      purpose == Purpose::read ? to_read(all)
      : purpose == Purpose::cancel
          ? to_cancel(all)
          : on_this_cluster(nearby(all, purpose == Purpose::control), true);
  if (meant.empty()) {
    throw InputError(
        "no job named {} belongs to this folder and cluster; go to its project, or give its full "
        "name:{}",
        name, listed(all));
  }
  if (meant.size() > 1) {
    throw InputError("several jobs are named {}; give the full name of one:{}", name,
                     listed(meant));
  }
  Job job = meant.front();
  if (purpose == Purpose::destroy) require_known_cluster(job.records[0]);
  std::vector<Job> others = all;
  std::erase_if(others, [&](const Job& other) { return other.stamp == job.stamp; });
  if (!others.empty()) {
    job.note = fmt::format("this is the {} of {}; that name is also used by:{}", name,
                           job.owner.text(), listed(others));
  }
  if (purpose == Purpose::read) pass_over_other_commands(job);
  return job;
}

Job require_job(const std::string& name, Purpose purpose) {
  Job job = find_job(name, purpose);
  if (!job.note.empty()) log_line("sgang: " + job.note);
  return job;
}

bool is_from_here(const store::Record& record) {
  const store::Owner owner = record.owner();
  return is_here(owner) && (owner.cluster.empty() || ran_in_sandbox(record) ||
                            owner.cluster == store::this_cluster());
}

std::optional<std::string> other_cluster_of(const store::Record& record) {
  const store::Owner owner = record.owner();
  if (owner.cluster.empty() || ran_in_sandbox(record) || owner.on(store::this_cluster())) {
    return std::nullopt;
  }
  return owner.cluster;
}

}  // namespace sgang::queue
