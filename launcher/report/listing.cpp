#include "launcher/report/listing.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <set>
#include <thread>
#include <unordered_map>

#include "base/text.h"
#include "launcher/report/figures.h"
#include "launcher/report/job.h"
#include "launcher/spec/consistency.h"

namespace sgang::report {
namespace {

constexpr std::string_view index_header = "sgang index 1\n";

// One name in the home, on its way to a summary.
struct Entry {
  std::string stamp;
  std::string key;   // the record, and which writing of its status
  std::string line;  // for the index; empty unless the job has ended
  bool indexed = false;
  std::optional<Summary> summary;
};

std::string one_line(std::string_view text) {
  std::string line(text.substr(0, text.find('\n')));
  std::ranges::replace(line, '\t', ' ');
  return line;
}

Summary summarize(const store::Observed& observed) {
  const auto& [record, status] = observed;
  const spec::JobSpec job = record.submission().job;
  return {.name = record.name(),
          .state = status.state,
          .kind = one_line(kind_of(job)),
          .reason = one_line(status.reason),
          .slurm_job = status.slurm_jobs.empty() ? 0 : status.slurm_jobs.back(),
          .submitted_ms = record.submitted_ms(),
          .started_ms = started_ms(status).value_or(0),
          .ended_ms = ended_ms(status).value_or(0),
          .total_steps = status.total_steps.value_or(0),
          .step = status.step,
          .restarts = status.restarts,
          .ranks = job.ranks(),
          .gpus = requested(job).gpus};
}

std::string to_line(const Summary& job) {
  return fmt::format("{}\t{}\t{}\t{}\t{}\t{}\t{}\t{}\t{}\t{}\t{}\t{}", static_cast<int>(job.state),
                     job.slurm_job, job.submitted_ms, job.started_ms, job.ended_ms, job.total_steps,
                     job.step, job.restarts, job.ranks, job.gpus, job.kind, job.reason);
}

std::string_view take_field(std::string_view& text, char end) {
  const std::string_view field = text.substr(0, text.find(end));
  text.remove_prefix(std::min(field.size() + 1, text.size()));
  return field;
}

std::optional<Summary> from_line(const std::string& name, std::string_view line) {
  Summary job{.name = name};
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
  job.reason = line;
  return job;
}

std::string read_index(const fs::path& path) {
  try {
    std::string text = read_file(path);
    return text.starts_with(index_header) ? text.substr(index_header.size()) : "";
  } catch (const Error&) {
    return "";
  }
}

// Record::latest() and a stat, in the fewest system calls.
void identify(int jobs, const std::string& name, Entry& entry) {
  const Fd directory(::openat(jobs, name.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  alignas(dirent64) std::array<char, 4096> block;
  for (ssize_t got = 0; (got = ::getdents64(directory.get(), block.data(), block.size())) > 0;) {
    for (ssize_t at = 0; at < got;) {
      const auto* const found = reinterpret_cast<const dirent64*>(&block[at]);
      if (found->d_name[0] != '.' && found->d_name > entry.stamp) entry.stamp = found->d_name;
      at += found->d_reclen;
    }
  }
  struct stat about{};
  ::fstatat(directory.get(), (entry.stamp + "/status.json").c_str(), &about, 0);
  entry.key = fmt::format("{}/{} {} {}.{}", name, entry.stamp, about.st_size, about.st_mtim.tv_sec,
                          about.st_mtim.tv_nsec);
}

// On NFS each is a round trip, so more threads than cores are worth having.
void for_each_in_parallel(size_t count, const std::function<void(size_t)>& work) {
  std::atomic<size_t> next = 0;
  const auto take_turns = [&] {
    for (size_t i = 0; (i = next++) < count;) work(i);
  };
  std::vector<std::jthread> threads;
  while (threads.size() < std::min<size_t>(count / 64, 7)) threads.emplace_back(take_turns);
  take_turns();
}

void write_index(const fs::path& path, const std::vector<Entry>& entries) {
  std::string text(index_header);
  for (const Entry& entry : entries) {
    if (!entry.line.empty()) text += entry.key + '\t' + entry.line + '\n';
  }
  try {
    // It has a part of what only a record's owner may read.
    const fs::path directory = path.parent_path();
    ::mkdir(directory.c_str(), 0700);
    replace_file(path, text, Durability::cached);
  } catch (const Error&) {
    return;  // Without it the next listing is only slower.
  }
}

}  // namespace

Listing list_jobs(store::Observer& observer) {
  const fs::path jobs = store::jobs();
  const fs::path index_path = store::home() / "index/jobs";
  const std::string index_text = read_index(index_path);
  std::unordered_map<std::string_view, std::string_view> index;
  for (std::string_view rest = index_text; rest.find('\n') != std::string_view::npos;) {
    std::string_view line = take_field(rest, '\n');
    const std::string_view key = take_field(line, '\t');
    index[key] = line;
  }

  std::vector<std::string> names = list_directory(jobs);
  std::erase_if(names, [](const std::string& name) { return !spec::is_name(name); });
  const Fd directory(::open(jobs.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  std::vector<Entry> entries(names.size());
  const auto record_at = [&](size_t i) {
    return store::Record(jobs / names[i] / entries[i].stamp);
  };
  for_each_in_parallel(names.size(), [&](size_t i) {
    Entry& entry = entries[i];
    identify(directory.get(), names[i], entry);
    if (const auto found = index.find(entry.key); found != index.end()) {
      entry.summary = from_line(names[i], found->second);
      entry.indexed = entry.summary.has_value();
      if (entry.indexed) entry.line = found->second;
    }
    if (entry.indexed || entry.stamp.empty()) return;
    try {
      const store::Record record = record_at(i);
      store::Status status = record.status();
      // One that never started has its Slurm job in another file, which the observer reads.
      if (!store::has_ended(status.state) || status.slurm_jobs.empty()) return;
      entry.line = to_line(entry.summary.emplace(summarize({record, std::move(status)})));
    } catch (const Error&) {
      return;  // Reported below.
    }
  });

  std::vector<store::Record> rest;
  for (size_t i = 0; i < entries.size(); ++i) {
    if (!entries[i].summary && !entries[i].stamp.empty()) rest.push_back(record_at(i));
  }
  Listing listing;
  std::set<std::string> slurm_errors;
  for (store::Observed& job : observer.observe(rest, &listing.warnings)) {
    Entry& entry = entries[std::ranges::lower_bound(names, job.record.name()) - names.begin()];
    try {
      entry.summary = summarize(job);
      if (!job.status.heard.error.empty()) {
        slurm_errors.insert(job.status.heard.error);
        entry.summary->reason = "as last stored";
      }
      // What was only inferred from Slurm's silence may be seen otherwise from another host.
      if (!store::has_ended(job.status.state)) {
        listing.unfinished.push_back(std::move(job));
      } else if (job.status.heard.ended_ms != 0 || store::has_ended(job.record.status().state)) {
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

  const auto kept = static_cast<size_t>(std::ranges::count(entries, true, &Entry::indexed));
  if (kept != index.size() || std::ranges::any_of(entries, [](const Entry& entry) {
        return !entry.indexed && !entry.line.empty();
      })) {
    write_index(index_path, entries);
  }
  for (Entry& entry : entries) {
    if (entry.summary) listing.jobs.push_back(*std::move(entry.summary));
  }
  std::ranges::sort(listing.jobs, {},
                    [](const Summary& job) { return std::tie(job.submitted_ms, job.name); });
  return listing;
}

Json to_json(const Summary& job) {
  const auto unless_zero = [](auto value) {
    return value != 0 ? std::optional(value) : std::nullopt;
  };
  Json json = Json::object();
  json.get_ref<Json::object_t&>().reserve(13);
  json["name"] = job.name;
  json["kind"] = job.kind;
  json["state"] = store::name_of(job.state);
  json["reason"] = job.reason;
  json["slurm_job"] = unless_zero(job.slurm_job);
  json["submitted"] = format_utc(job.submitted_ms);
  json["started"] = time_or_null(unless_zero(job.started_ms));
  json["ended"] = time_or_null(unless_zero(job.ended_ms));
  json["step"] = job.step;
  json["total_steps"] = unless_zero(job.total_steps);
  json["restarts"] = job.restarts;
  json["ranks"] = job.ranks;
  json["gpus"] = job.gpus;
  return json;
}

}  // namespace sgang::report
