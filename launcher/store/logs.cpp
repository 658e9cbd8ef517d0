#include "launcher/store/logs.h"

#include <fcntl.h>

#include <array>
#include <set>

#include "base/clock.h"
#include "base/error.h"

namespace sgang::store {
namespace {

constexpr size_t stamp_width = std::string_view("2030-01-31T23:59:59.123Z ").size();

}  // namespace

fs::path log_path(const Record& record, const std::string& source, uint64_t number) {
  return record.logs() / fmt::format("{}.{}.log", source, number);
}

std::string stamp_line(std::string_view text) {
  return fmt::format("{} {}\n", format_utc(unix_ms()), text);
}

std::optional<std::string_view> LogReader::Cursor::peek() {
  for (;;) {
    if (const size_t end = block.find('\n', at); end != std::string::npos) {
      return std::string_view(block).substr(at, end - at);
    }
    block.erase(0, std::exchange(at, 0));
    // Opened each time: that is when NFS looks for new data, and a job may have thousands of these.
    const Fd file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
    std::array<char, 16384> more{};
    const ssize_t got = ::pread(file.get(), more.data(), more.size(), offset);
    if (got <= 0) return std::nullopt;
    offset += got;
    block.append(more.data(), static_cast<size_t>(got));
  }
}

void LogReader::read(const Sink& sink) {
  for (const std::string& name : list_directory(record_.logs())) {
    cursors_.try_emplace(name, Cursor{record_.logs() / name});
  }
  std::set<std::pair<std::string, std::string>> heads;  // time and file
  const auto look_at = [&](const std::string& name) {
    if (const auto line = cursors_[name].peek()) heads.emplace(line->substr(0, stamp_width), name);
  };
  for (const auto& [name, cursor] : cursors_) look_at(name);
  while (!heads.empty()) {
    const std::string name = heads.extract(heads.begin()).value().second;
    Cursor& cursor = cursors_[name];
    const std::string_view line = cursor.peek().value_or("");
    sink(fs::path(name).stem().stem(), line.substr(std::min(stamp_width, line.size())));
    cursor.at += line.size() + 1;
    look_at(name);
  }
  while (const auto line = slurm_.peek()) {
    sink("slurm", *line);
    slurm_.at += line->size() + 1;
  }
}

}  // namespace sgang::store
