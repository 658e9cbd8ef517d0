#include "launcher/report/listing.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <future>
#include <set>
#include <span>

#include "base/text.h"
#include "launcher/job/job_spec.h"
#include "launcher/store/parallel.h"

namespace sgang::report {
namespace {

constexpr std::string_view index_header = "sgang index 2\n";

// A job's latest submission, on its way to a summary.
struct Entry {
  std::string stamp;
  std::string version;  // the size and time of its status file
  std::string line;     // for the index; empty unless the job has ended
  std::optional<Summary> summary;
};

// The jobs of one name.
struct Name {
  std::string version;  // the size and time of its directory
  std::vector<Entry> entries;
};

// A line of the index, which has one for each Entry.
struct Indexed {
  std::string_view name;
  std::string_view name_version;
  std::string_view stamp;
  std::string_view version;
  std::string_view line;
};

std::string one_line(std::string_view text) {
  std::string line(text.substr(0, text.find('\n')));
  std::ranges::replace(line, '\t', ' ');
  return line;
}

Summary summarize(const store::Record& record, const store::Overview& job) {
  const store::Owner owner = record.owner();
  const store::Shape shape = job.shape ? *job.shape : store::shape_of(record.submission().job);
  return {.name = record.name(),
          .stamp = record.path().filename(),
          .project = one_line(owner.project),
          .cluster = one_line(owner.cluster),
          .state = job.state,
          .kind = one_line(shape.kind),
          .reason = one_line(job.reason),
          .slurm_job = job.slurm_job,
          .submitted_ms = record.submitted_ms(),
          .started_ms = job.started_ms,
          .ended_ms = job.ended_ms,
          .total_steps = job.total_steps,
          .step = job.step,
          .restarts = job.restarts,
          .ranks = shape.ranks,
          .gpus = shape.gpus};
}

std::string to_line(const Summary& job) {
  return fmt::format("{}\t{}\t{}\t{}\t{}\t{}\t{}\t{}\t{}\t{}\t{}\t{}\t{}\t{}",
                     static_cast<int>(job.state), job.slurm_job, job.submitted_ms, job.started_ms,
                     job.ended_ms, job.total_steps, job.step, job.restarts, job.ranks, job.gpus,
                     job.kind, job.project, job.cluster, job.reason);
}

std::string_view take_field(std::string_view& text, char end) {
  const std::string_view field = text.substr(0, text.find(end));
  text.remove_prefix(std::min(field.size() + 1, text.size()));
  return field;
}

std::optional<Summary> from_line(const Indexed& indexed) {
  std::string_view line = indexed.line;
  Summary job{.name = std::string(indexed.name), .stamp = std::string(indexed.stamp)};
  uint8_t state = 0;
  const auto read = [&]<typename Number>(Number& field) {
    const auto value = to_number<Number>(take_field(line, '\t'));
    field = value.value_or(0);
    return value.has_value();
  };
  const auto read_all = [&](auto&... fields) { return (read(fields) && ...); };
  if (!read_all(state, job.slurm_job, job.submitted_ms, job.started_ms, job.ended_ms,
                job.total_steps, job.step, job.restarts, job.ranks, job.gpus) ||
      state > static_cast<uint8_t>(store::State::Cancelled)) {
    return std::nullopt;
  }
  job.state = static_cast<store::State>(state);
  job.kind = take_field(line, '\t');
  job.project = take_field(line, '\t');
  job.cluster = take_field(line, '\t');
  job.reason = line;
  return job;
}

std::string version_of(const struct stat& about) {
  return fmt::format("{}:{}.{}", about.st_size, about.st_mtim.tv_sec, about.st_mtim.tv_nsec);
}

std::string read_index(const fs::path& path) {
  try {
    std::string text = read_file(path);
    return text.starts_with(index_header) ? text.substr(index_header.size()) : "";
  } catch (const Error&) {
    return "";
  }
}

// One name's directory, read in the fewest system calls.
class Submissions {
 public:
  // Opened, since that is when NFS looks for changes.
  Submissions(int jobs, const std::string& name)
      : directory_(::openat(jobs, name.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC)) {}

  // Empty if it has only just changed, since it may change again within the same tick of its clock.
  std::string version() const {
    struct stat about{};
    ::fstat(directory_.get(), &about);
    return about.st_mtime + 2 < unix_ms() / 1000 ? version_of(about) : "";
  }

  std::string status_version(const std::string& stamp) const {
    struct stat about{};
    ::fstatat(directory_.get(), (stamp + "/status.json").c_str(), &about, 0);
    return version_of(about);
  }

 private:
  Fd directory_;
};

std::vector<Indexed> lines_of(std::string_view index) {
  std::vector<Indexed> lines;
  while (index.find('\n') != std::string_view::npos) {
    std::string_view line = take_field(index, '\n');
    lines.push_back({take_field(line, '\t'), take_field(line, '\t'), take_field(line, '\t'),
                     take_field(line, '\t'), line});
  }
  if (!std::ranges::is_sorted(lines, {}, &Indexed::name)) lines.clear();
  return lines;
}

void update_index(const fs::path& path, const std::string& old,
                  const std::vector<std::string>& names, const std::vector<Name>& found) {
  std::string text;
  for (size_t i = 0; i < names.size(); ++i) {
    for (const Entry& entry : found[i].entries) {
      text.append(names[i]).append("\t").append(found[i].version).append("\t").append(entry.stamp);
      text.append("\t").append(entry.line.empty() ? "" : entry.version);
      text.append("\t").append(entry.line) += '\n';
    }
  }
  if (text == old) return;
  try {
    // The index is as private as the records that it quotes.
    const fs::path directory = path.parent_path();
    ::mkdir(directory.c_str(), 0700);
    replace_file(path, std::string(index_header) + text, Durability::cached);
  } catch (const Error&) {
    return;  // Without it the next listing is only slower.
  }
}

// Gives a summary to each job that the index has, or whose record says plainly that it has ended.
Name read_name(const fs::path& root, int jobs, const std::string& name,
               std::span<const Indexed> known) {
  const Submissions submissions(jobs, name);
  Name found{submissions.version()};
  if (!known.empty() && !found.version.empty() && known[0].name_version == found.version) {
    for (const Indexed& indexed : known) found.entries.push_back({std::string(indexed.stamp)});
  } else {
    for (const store::Record& record : store::latest_by_owner(store::Record::all(name))) {
      found.entries.push_back({record.path().filename()});
    }
  }
  for (Entry& entry : found.entries) {
    entry.version = submissions.status_version(entry.stamp);
    const auto indexed = std::ranges::find(known, entry.stamp, &Indexed::stamp);
    if (indexed != known.end() && indexed->version == entry.version) {
      entry.summary = from_line(*indexed);
    }
    if (entry.summary) {
      entry.line = indexed->line;
      continue;
    }
    const store::Record record(root / name / entry.stamp);
    try {
      auto overview = record.overview();
      if (!overview) overview = store::overview_of(record.status());
      // One that never started has its Slurm job in another file, which the observer reads.
      if (!store::has_ended(overview->state) || overview->slurm_job == 0) continue;
      entry.line = to_line(entry.summary.emplace(summarize(record, *overview)));
    } catch (const Error&) {
      continue;  // The observer reports it.
    }
  }
  return found;
}

void observe_the_rest(queue::Observer& observer, const std::vector<std::string>& names,
                      std::vector<Name>& found, Listing& listing) {
  std::vector<store::Record> rest;
  std::map<std::string, Entry*> entries;
  for (size_t i = 0; i < names.size(); ++i) {
    for (Entry& entry : found[i].entries) {
      if (entry.summary) continue;
      entries[rest.emplace_back(store::jobs() / names[i] / entry.stamp).id()] = &entry;
    }
  }
  std::set<std::string> slurm_errors;
  for (queue::Observed& job : observer.observe(rest, &listing.warnings)) {
    Entry& entry = *entries.at(job.record.id());
    try {
      entry.summary = summarize(job.record, store::overview_of(job.status));
      if (!job.status.slurm.error.empty()) {
        slurm_errors.insert(job.status.slurm.error);
        entry.summary->reason = "as last stored";
      }
      // An end that is inferred only from the lack of a Slurm job is not indexed: another host may
      // see that job.
      if (!store::has_ended(job.status.state)) {
        listing.unfinished.push_back(std::move(job));
      } else if (job.status.slurm.ended_ms != 0 || store::has_ended(job.record.status().state)) {
        entry.line = to_line(*entry.summary);
      }
    } catch (const Error& error) {
      listing.warnings.emplace_back(error.what());
    }
  }
  for (const std::string& error : slurm_errors) {
    listing.warnings.push_back("Slurm cannot be asked, so waiting jobs are as last stored: " +
                               error);
  }
}

}  // namespace

Listing list_jobs(queue::Observer& observer) {
  const fs::path jobs = store::jobs();
  const fs::path index_path = index_file();
  auto listed = std::async(std::launch::async, list_directory, jobs);
  const std::string index_text = read_index(index_path);
  const std::vector<Indexed> index = lines_of(index_text);

  std::vector<std::string> names = listed.get();
  std::erase_if(names, [](const std::string& name) { return !spec::is_name(name); });
  const Fd directory(::open(jobs.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  std::vector<Name> found(names.size());
  store::for_each_in_parallel(names.size(), [&](size_t i) {
    const auto known =
        std::ranges::equal_range(index, std::string_view(names[i]), {}, &Indexed::name);
    try {
      found[i] = read_name(jobs, directory.get(), names[i], known);
    } catch (const Error&) {
      return;  // It is no directory.
    }
  });
  Listing listing;
  observe_the_rest(observer, names, found, listing);
  update_index(index_path, index_text, names, found);

  std::vector<Summary*> order;
  for (Name& name : found) {
    for (Entry& entry : name.entries) {
      if (!entry.summary) continue;
      entry.summary->shares_name = name.entries.size() > 1;
      order.push_back(&*entry.summary);
    }
  }
  std::ranges::sort(order, {},
                    [](const Summary* job) { return std::tie(job->submitted_ms, job->name); });
  listing.jobs.reserve(order.size());
  for (Summary* job : order) listing.jobs.push_back(std::move(*job));
  return listing;
}

fs::path index_file() { return store::home() / "index/jobs"; }

// Not by way of a Json, which would take longer than all the rest of a listing.
std::string as_json(const Summary& job) {
  const auto number = [](uint64_t value) { return value != 0 ? std::to_string(value) : "null"; };
  const auto time = [](int64_t ms) { return ms != 0 ? '"' + format_utc(ms) + '"' : "null"; };
  const auto text = [](const std::string& value) {
    return value.empty() || spec::is_name(value) ? '"' + value + '"' : dump_json(value);
  };
  return fmt::format(R"({{"name":{},"full_name":"{}/{}","project":{},"cluster":{},)"
                     R"("kind":{},"state":"{}","reason":{},"slurm_job":{},)"
                     R"("submitted":{},"started":{},"ended":{},"step":{},"total_steps":{},)"
                     R"("restarts":{},"ranks":{},"gpus":{}}})",
                     text(job.name), job.name, job.stamp, text(job.project),
                     job.cluster.empty() ? "null" : text(job.cluster), text(job.kind),
                     store::name_of(job.state), text(job.reason), number(job.slurm_job),
                     time(job.submitted_ms), time(job.started_ms), time(job.ended_ms), job.step,
                     number(job.total_steps), job.restarts, job.ranks, job.gpus);
}

}  // namespace sgang::report
