#include "launcher/report/listing.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <algorithm>
#include <array>
#include <future>
#include <set>

#include "base/text.h"
#include "launcher/report/figures.h"
#include "launcher/report/skim.h"
#include "launcher/spec/consistency.h"
#include "launcher/store/parallel.h"

namespace sgang::report {
namespace {

constexpr std::string_view index_header = "sgang index 1\n";

// One name in the home, on its way to a summary.
struct Entry {
  std::string stamp;
  std::string key;   // which writing of the name's directory, the stamp, which of its status
  std::string line;  // for the index; empty unless the job has ended
  bool indexed = false;
  std::optional<Shape> shape;
  std::optional<Summary> summary;
};

std::string one_line(std::string_view text) {
  std::string line(text.substr(0, text.find('\n')));
  std::ranges::replace(line, '\t', ' ');
  return line;
}

Summary summarize(const std::string& name, const std::string& stamp, const store::Status& status,
                  const Shape& shape) {
  return {.name = name,
          .state = status.state,
          .kind = one_line(shape.kind),
          .reason = one_line(status.reason),
          .slurm_job = status.slurm_jobs.empty() ? 0 : status.slurm_jobs.back(),
          .submitted_ms = store::Record::time_of(stamp),
          .started_ms = started_ms(status).value_or(0),
          .ended_ms = ended_ms(status).value_or(0),
          .total_steps = status.total_steps.value_or(0),
          .step = status.step,
          .restarts = status.restarts,
          .ranks = shape.ranks,
          .gpus = shape.gpus};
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

  // Record::latest() and a stat. `known` is the key that the name had.
  void identify(std::string_view known, Entry& entry) const {
    struct stat about{};
    ::fstat(directory_.get(), &about);
    // One that has only just changed may change again within the same tick of its clock.
    const bool settled = about.st_mtime + 2 < unix_ms() / 1000;
    const std::string version = settled ? version_of(about) : "new";
    const bool same = take_field(known, ' ') == version && settled;
    entry.stamp = same ? std::string(take_field(known, ' ')) : latest(about.st_nlink);
    ::fstatat(directory_.get(), (entry.stamp + "/status.json").c_str(), &(about = {}), 0);
    entry.key = version + ' ' + entry.stamp + ' ' + version_of(about);
  }

  // Empty if it cannot be read. After a short read it is whole, or else is not valid JSON.
  std::string read(const std::string& path) const {
    const Fd file(::openat(directory_.get(), path.c_str(), O_RDONLY | O_CLOEXEC));
    std::string text;
    std::array<char, 4096> block{};
    for (ssize_t got = block.size(); got == std::ssize(block);) {
      got = ::read(file.get(), block.data(), block.size());
      text.append(block.data(), static_cast<size_t>(std::max<ssize_t>(got, 0)));
    }
    return text;
  }

 private:
  std::string latest(nlink_t links) const {
    std::string newest;
    nlink_t directories = 0;
    alignas(dirent64) std::array<char, 4096> block{};
    for (long got = 0;
         (got = ::syscall(SYS_getdents64, directory_.get(), block.data(), block.size())) > 0;) {
      for (long at = 0; at < got;) {
        const auto* const entry = reinterpret_cast<const dirent64*>(block.data() + at);
        if (entry->d_name[0] != '.' && newest < entry->d_name) newest = entry->d_name;
        directories += entry->d_type == DT_DIR ? 1 : 0;
        at += entry->d_reclen;
      }
      // Where a file system counts them, that is all.
      if (links > 2 && directories == links) break;
    }
    return newest;
  }

  Fd directory_;
};

void write_index(const fs::path& path, const std::vector<std::string>& names,
                 const std::vector<Entry>& entries) {
  std::string text(index_header);
  for (size_t i = 0; i < names.size(); ++i) {
    const Entry& entry = entries[i];
    if (entry.line.empty()) continue;
    text.append(names[i]).append("\t").append(entry.key).append("\t").append(entry.line) += '\n';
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
  auto listed = std::async(std::launch::async, list_directory, jobs);
  const std::string index_text = read_index(index_path);
  // Sorted, as it was written.
  std::vector<std::pair<std::string_view, std::string_view>> index;
  for (std::string_view rest = index_text; rest.find('\n') != std::string_view::npos;) {
    std::string_view line = take_field(rest, '\n');
    const std::string_view name = take_field(line, '\t');
    index.emplace_back(name, line);
  }
  if (!std::ranges::is_sorted(index)) index.clear();

  std::vector<std::string> names = listed.get();
  std::erase_if(names, [](const std::string& name) { return !spec::is_name(name); });
  const Fd directory(::open(jobs.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  std::vector<Entry> entries(names.size());
  Shapes shapes;
  store::for_each_in_parallel(names.size(), [&](size_t i) {
    Entry& entry = entries[i];
    const auto found =
        std::ranges::lower_bound(index, names[i], {}, [](const auto& pair) { return pair.first; });
    std::string_view line = found != index.end() && found->first == names[i] ? found->second : "";
    const std::string_view key = take_field(line, '\t');
    try {
      const Submissions submissions(directory.get(), names[i]);
      submissions.identify(key, entry);
      if (key == entry.key) entry.summary = from_line(names[i], line);
      entry.indexed = entry.summary.has_value();
      if (entry.indexed) entry.line = line;
      if (entry.indexed || entry.stamp.empty()) return;
      entry.shape = shapes.of(submissions.read(entry.stamp + "/job.json"));
      const auto status = skim_status(submissions.read(entry.stamp + "/status.json"));
      // One that never started has its Slurm job in another file, which the observer reads.
      if (!status || !store::has_ended(status->state) || status->slurm_jobs.empty()) return;
      entry.line =
          to_line(entry.summary.emplace(summarize(names[i], entry.stamp, *status, *entry.shape)));
    } catch (const Error&) {
      return;  // Reported below.
    }
  });

  std::vector<store::Record> rest;
  for (size_t i = 0; i < entries.size(); ++i) {
    if (!entries[i].summary && !entries[i].stamp.empty()) {
      rest.emplace_back(jobs / names[i] / entries[i].stamp);
    }
  }
  Listing listing;
  std::set<std::string> slurm_errors;
  for (store::Observed& job : observer.observe(rest, &listing.warnings)) {
    Entry& entry = entries[std::ranges::lower_bound(names, job.record.name()) - names.begin()];
    try {
      if (!entry.shape) entry.shape = shape_of(job.record.submission().job);
      entry.summary = summarize(job.record.name(), entry.stamp, job.status, *entry.shape);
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
    write_index(index_path, names, entries);
  }
  std::vector<std::pair<int64_t, size_t>> order;
  for (size_t i = 0; i < entries.size(); ++i) {
    if (entries[i].summary) order.emplace_back(entries[i].summary->submitted_ms, i);
  }
  std::ranges::sort(order);
  listing.jobs.reserve(order.size());
  for (const auto& [time, i] : order) listing.jobs.push_back(*std::move(entries[i].summary));
  return listing;
}

// Not by way of a Json, which would take longer than all the rest of a listing.
std::string as_json(const Summary& job) {
  const auto number = [](uint64_t value) { return value != 0 ? std::to_string(value) : "null"; };
  const auto time = [](int64_t ms) { return ms != 0 ? '"' + format_utc(ms) + '"' : "null"; };
  const auto text = [](const std::string& value) {
    return value.empty() || spec::is_name(value) ? '"' + value + '"' : dump_json(value);
  };
  return fmt::format(R"({{"name":{},"kind":{},"state":"{}","reason":{},"slurm_job":{},)"
                     R"("submitted":{},"started":{},"ended":{},"step":{},"total_steps":{},)"
                     R"("restarts":{},"ranks":{},"gpus":{}}})",
                     text(job.name), text(job.kind), store::name_of(job.state), text(job.reason),
                     number(job.slurm_job), time(job.submitted_ms), time(job.started_ms),
                     time(job.ended_ms), job.step, number(job.total_steps), job.restarts, job.ranks,
                     job.gpus);
}

}  // namespace sgang::report
