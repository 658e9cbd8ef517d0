#include "launcher/report/failure.h"

#include <algorithm>

#include "base/text.h"
#include "launcher/report/figures.h"
#include "launcher/store/logs.h"

namespace sgang::report {
namespace {

constexpr std::ptrdiff_t lines_shown = 10;
constexpr size_t longest_shown = 400;
// A launcher or an interpreter may print a page after the error itself.
constexpr size_t lines_searched = 60;

bool mentions(std::string_view text, std::initializer_list<const char*> phrases) {
  const std::string plain = lower(text);
  return std::ranges::any_of(
      phrases, [&](const char* phrase) { return plain.find(phrase) != std::string::npos; });
}

// In the words of the kernel, Slurm, C++, Python and the frameworks.
std::string lack_of_memory(std::string line, const Failure& failure = {}) {
  // Nodes and roles are often named after their GPUs.
  for (const std::string& name : {failure.source, failure.node}) {
    const size_t at = name.empty() ? std::string::npos : line.find(name);
    if (at != std::string::npos) line.erase(at, name.size());
  }
  if (mentions(line, {"cudaerrormemoryallocation", "cublas_status_alloc_failed",
                      "cudnn_status_alloc_failed", "out of memory while trying to allocate"})) {
    return "gpu";
  }
  if (!mentions(line, {"out of memory", "out_of_memory", "memoryerror", "std::bad_alloc",
                       "cannot allocate memory", "can't allocate memory", "oom when allocating",
                       "oom-kill", "oom_kill", "exceeded memory limit", "exceeded job memory"})) {
    return "";
  }
  return mentions(line, {"cuda", "gpu"}) ? "gpu" : "host";
}

}  // namespace

std::optional<Failure> failure_of(const queue::Observed& job) {
  const auto& [record, status] = job;
  if (status.state != store::State::Failed) return std::nullopt;

  // A reason begins with whoever is to blame.
  Failure failure;
  const std::string subject = status.reason.substr(0, status.reason.find_first_of(" :"));
  for (const char* step : {"setup", "stage-in", "teardown", "stage-out"}) {
    if (subject == step) failure.source = subject;
  }
  for (const store::RankStatus& rank : status.ranks) {
    if (subject == fmt::format("{}-{}", rank.role, rank.index)) failure = {subject, rank.node};
  }

  store::LogFilter filter{.source = [&](const std::string& source) {
    return failure.source.empty() ? source != "sgang" : source == failure.source;
  }};
  store::LogReader reader(record, filter);
  reader.keep_last(lines_searched);
  const int64_t last_start_ms = status.setbacks.empty() ? 0 : status.setbacks.back().time_ms;
  const std::string last_start = format_utc(last_start_ms);
  std::vector<std::string> lines;
  reader.read([&](const store::LogLine& line) {
    const bool recent = line.time >= last_start && line.source != "slurm";
    const std::string lack = recent ? lack_of_memory(std::string(line.text), failure) : "";
    if (!lack.empty()) failure.out_of_memory = lack;
    const std::string text = printable(last_drawn(line.text)).substr(0, longest_shown);
    lines.push_back(failure.source.empty() ? fmt::format("[{}] {}", line.source, text) : text);
  });
  failure.last_lines.assign(lines.end() - std::min(lines_shown, std::ssize(lines)), lines.end());
  // Slurm's lines have no times, so after a restart they may be about an earlier failure.
  if ((!failure.node.empty() || status.setbacks.empty()) &&
      !lack_of_memory(record.slurm_output_since(last_start_ms).value_or("")).empty()) {
    failure.out_of_memory = "host";
  }
  for (const std::string& line : split(status.reason, '\n')) {
    if (std::string lack = lack_of_memory(line, failure); !lack.empty())
      failure.out_of_memory = lack;
  }
  return failure;
}

}  // namespace sgang::report
