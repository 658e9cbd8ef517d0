#include "launcher/report/skim.h"

#include <array>

#include "base/error.h"
#include "base/json.h"
#include "base/text.h"
#include "launcher/jobfile/encode.h"
#include "launcher/report/figures.h"

namespace sgang::report {
namespace {

// The keys that lead to a value. An array's elements have an empty one.
struct Place {
  std::array<std::string_view, 4> keys;
  size_t depth = 0;  // 1 for a member of the whole
};

// In one pass, calls visit(place, text) at the end of each value that is at most three deep. Throws
// Error if brackets or quotes do not close.
template <typename Visit>
void for_each_value(std::string_view text, const Visit& visit) {
  Place place;
  std::array<size_t, 4> starts{};
  size_t& depth = place.depth;
  std::string_view last_string;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '"') {
      const size_t first = ++i;
      while (i < text.size() && text[i] != '"') i += text[i] == '\\' ? 2 : 1;
      last_string = text.substr(first, i - first);
    } else if (c == '{' || c == '[' || c == ':') {
      if (c != ':') ++depth;
      if (depth >= starts.size()) continue;
      place.keys[depth] = c == ':' ? last_string : "";
      starts[depth] = i + 1;
    } else if ((c == ',' || c == '}' || c == ']') && depth > 0) {
      if (depth < starts.size()) {
        const size_t start = std::exchange(starts[depth], i + 1);
        if (i > start) visit(place, text.substr(start, i - start));
      }
      if (c != ',' && --depth == 0) return;
    }
  }
  throw Error("not valid JSON");
}

template <typename Number>
void read_number(std::string_view text, Number& field) {
  const auto number = to_number<Number>(trim(text));
  if (!number) throw Error("not a number");
  field = *number;
}

store::State state_named(std::string_view quoted) {
  for (int i = 0; quoted.size() > 2 && i <= static_cast<int>(store::State::Cancelled); ++i) {
    const auto state = static_cast<store::State>(i);
    if (quoted.substr(1, quoted.size() - 2) == store::name_of(state)) return state;
  }
  throw Error("not a state");
}

// All that decides a job's shape, and whether it can be read.
std::string shape_text(std::string_view submission) {
  std::string text;
  for_each_value(submission, [&](const Place& place, std::string_view value) {
    const std::string_view key = place.keys[place.depth];
    const bool counts = place.depth == 1 ? key == "version"
                        : place.depth == 2
                            ? key == "roles" || key == "framework" || key == "launch"
                            : place.keys[2] == "train" && (key == "model" || key == "strategy");
    if (counts) text.append(key).append(value);
  });
  return text;
}

}  // namespace

std::optional<store::Status> skim_status(std::string_view text) {
  store::Status status;
  int version = 0;
  try {
    for_each_value(text, [&](const Place& place, std::string_view value) {
      const std::string_view part = place.keys[1];
      if (place.depth == 1) {
        if (part == "version") read_number(value, version);
        if (part == "state") status.state = state_named(trim(value));
        if (part == "reason" && value != "\"\"") parse_json(value).get_to(status.reason);
        if (part == "restarts") read_number(value, status.restarts);
        if (part == "step") read_number(value, status.step);
        if (part == "total_steps") status.total_steps = to_number<uint64_t>(trim(value));
        if (part == "heartbeat_ms") read_number(value, status.heartbeat_ms);
      } else if (part == "slurm_jobs") {
        read_number(value, status.slurm_jobs.emplace_back());
      } else if (part == "ledger" && place.keys[2] == "first_started_ms") {
        read_number(value, status.ledger.first_started_ms);
      } else if (part == "events" && place.depth == 3 && place.keys[3] == "time_ms") {
        status.events.resize(1);
        read_number(value, status.events.back().time_ms);
      }
    });
  } catch (const std::exception&) {
    return std::nullopt;
  }
  return version == store::record_version ? std::optional(std::move(status)) : std::nullopt;
}

Shape shape_of(const spec::JobSpec& job) {
  return {kind_of(job), job.ranks(), requested(job).gpus};
}

Shape Shapes::of(std::string_view submission) {
  std::string text = shape_text(submission);
  {
    const std::scoped_lock lock(mutex_);
    if (const auto found = known_.find(text); found != known_.end()) return found->second;
  }
  Shape shape = shape_of(spec::decode_submission(submission).job);
  const std::scoped_lock lock(mutex_);
  known_.emplace(std::move(text), shape);
  return shape;
}

}  // namespace sgang::report
