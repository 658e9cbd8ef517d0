#include "launcher/store/record.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <ranges>

#include "base/clock.h"
#include "base/error.h"
#include "base/text.h"
#include "launcher/job/job_spec.h"

namespace sgang::store {
namespace {

// Generous, since it is compared between the clocks of two hosts.
constexpr int64_t heartbeat_lapse_ms = 30'000;
constexpr off_t request_bytes = 512;

std::string kind_of(const spec::JobSpec& job) {
  if (job.train) return fs::path(job.train->model.text()).filename();
  return job.framework == spec::Framework::none ? "command" : std::string(enum_name(job.framework));
}

template <typename Decode>
auto load(const fs::path& path, const Decode& decode_text) {
  const std::string text = read_file(path);
  try {
    return decode_text(text);
  } catch (const Error& error) {
    throw Error("cannot read {}: {}", path.native(), error.what());
  }
}

// In place, not by rename: another host sees new contents at its next open, but may go on for a
// minute resolving the name to the old file.
void overwrite(const fs::path& path, const std::string& text) {
  Fd file = open_file(path, O_WRONLY | O_CREAT | O_TRUNC, 0600);
  if (!write_fully(file.get(), text) || ::close(file.release()) != 0) {
    throw_errno("cannot write {}", path.native());
  }
}

template <typename T>
std::optional<T> load_if_there(const fs::path& path) {
  try {
    return decode<T>(read_file(path));
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace

fs::path jobs() { return home() / "jobs"; }

void secure_home() {
  const fs::path root = home();
  if (std::error_code ignored; !fs::exists(root, ignored)) {
    make_directories(root);
    ::chmod(root.c_str(), 0700);
  }
  for (const char* folder : {"jobs", "arrays", "checkpoints", "code", "index", "provenance"}) {
    const fs::path path = root / folder;
    if (::mkdir(path.c_str(), 0700) == 0) continue;
    if (errno != EEXIST) throw_errno("cannot make {}", path.native());
    // A link may lead to a folder that is shared. What sgang makes in these is private anyway.
    if (!fs::is_symlink(path)) ::chmod(path.c_str(), 0700);
  }
}

std::string Record::new_stamp() {
  std::string time = format_utc(unix_ms());
  std::erase_if(time, [](char c) { return c == ':' || c == '-'; });
  return time + "-" + random_hex(3);
}

Record Record::create(spec::Submission& submission, const Origin& origin,
                      const std::string& stamp) {
  const Owner owner = Owner::here(submission.job.directory);
  secure_home();
  const fs::path parent = jobs() / submission.job.name;
  Record record(parent / stamp);
  submission.id = record.id();
  submission.job.stage = record.path();

  // Filled under another name, so that no reader finds half a record.
  const Record draft(parent / ("." + record.path_.filename().native()));
  make_directories(draft.logs());
  ::chmod(draft.path_.c_str(), 0700);
  draft.save(submission);
  Status status{.heartbeat_ms = unix_ms(), .shape = shape_of(submission.job)};
  status.note(unix_ms(), "submitted");
  draft.save(status);
  draft.save(origin);
  draft.save(owner);
  draft.save(EnvironmentDigests::of(process::current_environment()));
  draft.save(Request{});
  open_file(draft.path_ / "lock", O_WRONLY | O_CREAT);
  fs::rename(draft.path_, record.path_);
  return record;
}

std::vector<Record> Record::all(const std::string& name) {
  if (!spec::is_name(name)) return {};
  const fs::path parent = jobs() / name;
  std::vector<Record> records;
  for (const std::string& stamp : list_directory(parent)) {
    if (!stamp.starts_with('.')) records.emplace_back(parent / stamp);
  }
  return records;
}

std::vector<Record> Record::all(const std::string& name, const Owner& owner) {
  std::vector<Record> records = all(name);
  std::erase_if(records, [&](const Record& record) { return !record.owner().same_as(owner); });
  return records;
}

std::optional<Record> Record::latest(const std::string& name, const Owner& owner) {
  const std::vector<Record> records = all(name);
  for (const Record& record : std::views::reverse(records)) {
    if (record.owner().same_as(owner)) return record;
  }
  return std::nullopt;
}

bool Record::is_latest() const {
  const auto last = latest(name(), owner());
  return !last || last->path_.filename() == path_.filename();
}

std::vector<Record> latest_by_owner(const std::vector<Record>& records) {
  if (records.size() < 2) return records;
  std::vector<Record> latest;
  std::map<std::string, std::vector<Owner>> seen;  // by project
  for (const Record& record : std::views::reverse(records)) {
    const Owner owner = record.owner();
    std::vector<Owner>& known = seen[owner.project];
    if (std::ranges::any_of(known, [&](const Owner& one) { return one.same_as(owner); })) continue;
    known.push_back(owner);
    latest.push_back(record);
  }
  std::ranges::reverse(latest);
  return latest;
}

std::vector<Record> Record::latest_of_each() {
  std::vector<Record> records;
  for (const std::string& name : list_directory(jobs())) {
    std::ranges::move(latest_by_owner(all(name)), std::back_inserter(records));
  }
  return records;
}

int64_t Record::time_of(const std::string& stamp) {
  std::string time = stamp.substr(0, stamp.find('-'));
  if (time.size() < std::string_view("20300131T235959").size()) return 0;
  time.insert(13, ":").insert(11, ":").insert(6, "-").insert(4, "-");
  return parse_utc(time).value_or(0);
}

void Record::refresh() const { open_file(path_, O_RDONLY | O_DIRECTORY); }

spec::Submission Record::submission() const {
  return load(submission_file(), spec::decode_submission);
}
Status Record::status() const {
  refresh();
  return load(status_file(), decode<Status>);
}
std::optional<Overview> Record::overview() const {
  const Fd file(::open(status_file().c_str(), O_RDONLY | O_CLOEXEC));
  std::array<char, 1024> start{};
  const ssize_t got = ::read(file.get(), start.data(), start.size());
  return got > 0 ? decode_overview({start.data(), static_cast<size_t>(got)}) : std::nullopt;
}
Origin Record::origin() const { return load(path_ / "origin.json", decode<Origin>); }
Owner Record::owner() const {
  if (auto owner = load_if_there<Owner>(path_ / "owner.json")) return *std::move(owner);
  try {
    // A record from before owner.json has only its project.
    return {.project = submission().job.directory};
  } catch (const std::exception&) {
    return {};
  }
}
std::optional<EnvironmentDigests> Record::environment() const {
  const fs::path file = path_ / "environment.json";
  return fs::exists(file) ? std::optional(load(file, decode<EnvironmentDigests>)) : std::nullopt;
}
Contact Record::contact() const { return load(path_ / "contact", decode<Contact>); }

std::optional<Request> Record::request() const {
  try {
    return decode_request(read_file(path_ / "request.json"));
  } catch (const Error&) {
    return std::nullopt;
  }
}
std::optional<SlurmEnd> Record::slurm_end() const {
  return load_if_there<SlurmEnd>(path_ / "last-word.json");
}
std::optional<Board> Record::board() const { return load_if_there<Board>(tensorboard_file()); }
History Record::history() const {
  return load_if_there<History>(path_ / "history.json").value_or(History{});
}

std::optional<std::string> Record::slurm_output_since(int64_t since_ms) const {
  constexpr off_t most = 16384;
  const Fd file(::open(slurm_output().c_str(), O_RDONLY | O_CLOEXEC));
  struct stat about{};
  if (::fstat(file.get(), &about) != 0) return std::nullopt;
  if ((about.st_mtime + 1) * 1000 < since_ms) return "";
  std::string text(most, '\0');
  const ssize_t got =
      ::pread(file.get(), text.data(), most, std::max<off_t>(about.st_size - most, 0));
  text.resize(static_cast<size_t>(std::max<ssize_t>(got, 0)));
  return text;
}

void Record::save(const Status& status, Durability durability) const {
  replace_file(status_file(), encode_status(status), durability);
}
void Record::save(const spec::Submission& submission) const {
  replace_file(submission_file(), spec::encode_submission(submission) + '\n', Durability::synced);
}
void Record::save(const Origin& origin) const {
  replace_file(path_ / "origin.json", encode(origin), Durability::synced);
}
void Record::save(const Owner& owner) const {
  replace_file(path_ / "owner.json", encode(owner), Durability::cached);
}
void Record::save(const EnvironmentDigests& environment) const {
  replace_file(path_ / "environment.json", encode(environment), Durability::cached);
}
void Record::save(const Contact& contact) const { overwrite(path_ / "contact", encode(contact)); }
void Record::save(const Request& request) const {
  // Over the old text, and never shorter, so that it needs no new space on a full disk.
  const fs::path path = path_ / "request.json";
  Fd file = open_file(path, O_WRONLY | O_CREAT, 0600);
  struct stat about{};
  if (::fstat(file.get(), &about) != 0) throw_errno("cannot write {}", path.native());
  const std::string text =
      fmt::format("{:{}}\n", encode_request(request), std::max(about.st_size, request_bytes) - 1);
  if (!write_fully(file.get(), text) || ::close(file.release()) != 0) {
    throw_errno("cannot write {}", path.native());
  }
}
void Record::save(const SlurmEnd& end) const {
  replace_file(path_ / "last-word.json", encode(end), Durability::cached);
}
void Record::save(const History& history) const {
  replace_file(path_ / "history.json", encode(history), Durability::cached);
}
void Record::save(const Board& board) const { overwrite(tensorboard_file(), encode(board)); }
void Record::forget_contact() const { ::unlink((path_ / "contact").c_str()); }

void Record::remove() const {
  // Hidden first, so that no reader finds half a record.
  fs::path target = path_.parent_path() / (".removed-" + path_.filename().native());
  if (::rename(path_.c_str(), target.c_str()) != 0 && errno != ENOENT) {
    // A full disk may have no room for the new name.
    if (errno != ENOSPC && errno != EDQUOT) throw_errno("cannot remove {}", path_.native());
    target = path_;
  }
  std::error_code ignored;
  fs::remove_all(target, ignored);
  fs::remove(path_.parent_path(), ignored);
}

fs::path Record::succession(uint64_t slurm_job) const {
  return path_ / fmt::format("replaced-{}", slurm_job);
}

Fd Record::hold_lock() const {
  Fd file = open_file(path_ / "lock", O_RDONLY);
  // Shared, since the next allocation's supervisor may start before the last has gone. Where the
  // file system has no locks, supervised() fails to test for one and goes by the heartbeat.
  struct flock lock{.l_type = F_RDLCK};
  ::fcntl(file.get(), F_OFD_SETLK, &lock);
  return file;
}

// On the supervisor's own machine its lock tells at once. Elsewhere locks may not be shared.
bool Record::supervised(const Status& status) const {
  if (status.boot_id == boot_id()) {
    struct flock lock{.l_type = F_WRLCK};
    if (::fcntl(open_file(path_ / "lock", O_RDONLY).get(), F_OFD_GETLK, &lock) == 0) {
      return lock.l_type != F_UNLCK;
    }
  }
  return !status.boot_id.empty() && unix_ms() - status.heartbeat_ms < heartbeat_lapse_ms;
}

Shape shape_of(const spec::JobSpec& job) {
  Shape shape{kind_of(job), job.ranks()};
  for (const spec::Role& role : job.roles) shape.gpus += role.max_replicas * role.gpus.count;
  return shape;
}

std::string boot_id() {
  static const std::string id(trim(read_file("/proc/sys/kernel/random/boot_id")));
  return id;
}

std::string sandbox_id() { return get_env("SGANG_SANDBOX").value_or(""); }

}  // namespace sgang::store
