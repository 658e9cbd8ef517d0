#include "launcher/store/logs.h"

#include <algorithm>
#include <queue>
#include <set>

#include "base/clock.h"
#include "base/text.h"

namespace sgang::store {
namespace {

constexpr const char* slurm_source = "slurm";

std::string source_of(const std::string& file) { return fs::path(file).stem().stem(); }

// A file's next line in a merge. Its views hold until that file is read again.
struct Head {
  LogFile::Line line;
  size_t file = 0;

  auto key() const { return std::pair(line.time, file); }
  bool operator<(const Head& other) const { return key() < other.key(); }
  bool operator>(const Head& other) const { return other < *this; }
};

}  // namespace

fs::path log_path(const Record& record, const std::string& source, uint64_t number) {
  return record.logs() / fmt::format("{}.{}.log", source, number);
}

std::string stamp_line(std::string_view text) {
  return fmt::format("{} {}\n", format_utc(unix_ms()), text);
}

std::vector<std::string> log_sources(const Record& record) {
  std::set<std::string> sources{slurm_source};
  for (const std::string& file : list_directory(record.logs())) {
    if (!file.starts_with('.')) sources.insert(source_of(file));
  }
  return {sources.begin(), sources.end()};
}

LogReader::LogReader(Record record, LogFilter filter)
    : record_(std::move(record)),
      filter_(std::move(filter)),
      since_(filter_.since_ms ? format_utc(std::max<int64_t>(*filter_.since_ms, 0)) : "") {
  filter_.text = lower(filter_.text);
}

void LogReader::find_files() {
  const auto add = [&](const fs::path& path, const std::string& source, bool stamped) {
    if (filter_.source && !filter_.source(source)) return;
    const auto [at, fresh] = cursors_.try_emplace(path.filename(), source, LogFile(path, stamped));
    Cursor& cursor = at->second;
    cursor.file.refresh();
    if (fresh && !since_.empty()) cursor.offset = cursor.file.first_since(since_);
  };
  for (const std::string& name : list_directory(record_.logs())) {
    if (!name.starts_with('.')) add(record_.logs() / name, source_of(name), true);
  }
  add(record_.slurm_output(), slurm_source, false);
}

bool LogReader::matches(std::string_view text) const {
  const auto same = [](char found, char wanted) {
    return (found >= 'A' && found <= 'Z' ? found - 'A' + 'a' : found) == wanted;
  };
  return filter_.text.empty() || !std::ranges::search(text, filter_.text, same).empty();
}

bool LogReader::keep_last(size_t lines, size_t most_bytes) {
  find_files();
  std::vector<std::pair<Cursor*, off_t>> files;  // each with where it may be read from
  std::priority_queue<Head> heads;
  const auto look_back = [&](size_t file) {
    const auto [cursor, floor] = files[file];
    if (cursor->offset <= floor) return;
    if (const auto line = cursor->file.before(cursor->offset)) heads.push({*line, file});
  };
  for (auto& [name, cursor] : cursors_) {
    files.emplace_back(&cursor, std::exchange(cursor.offset, cursor.file.end_of_lines()));
    look_back(files.size() - 1);
  }
  for (size_t bytes = 0; lines > 0 && !heads.empty();) {
    if (bytes > most_bytes) return false;
    const auto [line, file] = heads.top();
    heads.pop();
    if (matches(line.text)) --lines;
    bytes += static_cast<size_t>(line.end - line.start);
    files[file].first->offset = line.start;
    look_back(file);
  }
  return true;
}

void LogReader::read(const std::function<void(const LogLine&)>& sink) {
  find_files();
  std::vector<Cursor*> files;
  std::priority_queue<Head, std::vector<Head>, std::greater<>> heads;
  const auto look_ahead = [&](size_t file) {
    if (const auto line = files[file]->file.at(files[file]->offset)) heads.push({*line, file});
  };
  for (auto& [name, cursor] : cursors_) {
    files.push_back(&cursor);
    look_ahead(files.size() - 1);
  }
  while (!heads.empty()) {
    const auto [line, file] = heads.top();
    heads.pop();
    if (line.time >= since_ && matches(line.text))
      sink({line.time, files[file]->source, line.text});
    files[file]->offset = line.end;
    look_ahead(file);
  }
}

}  // namespace sgang::store
