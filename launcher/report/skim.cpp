#include "launcher/report/skim.h"

#include "base/error.h"
#include "base/json.h"
#include "base/text.h"
#include "launcher/report/figures.h"
#include "launcher/spec/encode.h"

namespace sgang::report {
namespace {

// Calls visit(key, value) with the text of each member of a JSON object or array. Throws Error if
// its brackets or quotes do not close.
template <typename Visit>
void for_each_member(std::string_view text, const Visit& visit) {
  int depth = 0;
  size_t start = 0;
  std::string_view key;
  const auto piece = [&](size_t end) {
    const size_t from = std::exchange(start, end + 1);
    return trim(text.substr(from, end - from));
  };
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '"') {
      for (++i; i < text.size() && text[i] != '"';) i += text[i] == '\\' ? 2 : 1;
    } else if (c == '{' || c == '[') {
      if (depth++ == 0) start = i + 1;
    } else if (c == ':' && depth == 1) {
      key = piece(i);
      if (key.size() >= 2) key = key.substr(1, key.size() - 2);
    } else if ((c == ',' && depth == 1) || ((c == '}' || c == ']') && --depth == 0)) {
      if (const std::string_view value = piece(i); !value.empty()) visit(key, value);
      if (depth == 0) return;
    }
  }
  throw Error("not valid JSON");
}

template <typename Number>
void read_number(std::string_view text, Number& field) {
  const auto number = to_number<Number>(text);
  if (!number) throw Error("not a number");
  field = *number;
}

template <typename Number>
void read_member(std::string_view object, std::string_view wanted, Number& field) {
  for_each_member(object, [&](std::string_view key, std::string_view value) {
    if (key == wanted) read_number(value, field);
  });
}

std::string_view last_member(std::string_view array) {
  std::string_view last;
  for_each_member(array, [&](std::string_view, std::string_view value) { last = value; });
  return last;
}

store::State state_named(std::string_view quoted) {
  for (int i = 0; i <= static_cast<int>(store::State::Cancelled); ++i) {
    const auto state = static_cast<store::State>(i);
    if (quoted.substr(1, quoted.size() - 2) == store::name_of(state)) return state;
  }
  throw Error("not a state");
}

// All that decides a job's shape, and whether it can be read.
std::string shape_text(std::string_view submission) {
  std::string text;
  const auto add = [&](std::string_view key, std::string_view value) {
    text.append(key).append(value);
  };
  for_each_member(submission, [&](std::string_view part, std::string_view content) {
    if (part == "version") add(part, content);
    if (part != "job") return;
    for_each_member(content, [&](std::string_view key, std::string_view value) {
      if (key == "roles" || key == "framework" || key == "launch") add(key, value);
      if (key != "train") return;
      for_each_member(value, [&](std::string_view setting, std::string_view choice) {
        if (setting == "model" || setting == "strategy") add(setting, choice);
      });
    });
  });
  return text;
}

}  // namespace

std::optional<store::Status> skim_status(std::string_view text) {
  store::Status status;
  int version = 0;
  try {
    for_each_member(text, [&](std::string_view key, std::string_view value) {
      if (key == "version") read_number(value, version);
      if (key == "state") status.state = state_named(value);
      if (key == "reason" && value != "\"\"") parse_json(value).get_to(status.reason);
      if (key == "restarts") read_number(value, status.restarts);
      if (key == "step") read_number(value, status.step);
      if (key == "total_steps" && value != "null") read_number(value, status.total_steps.emplace());
      if (key == "heartbeat_ms") read_number(value, status.heartbeat_ms);
      if (key == "ledger") read_member(value, "first_started_ms", status.ledger.first_started_ms);
      if (key == "slurm_jobs" && value != "[]") {
        read_number(last_member(value), status.slurm_jobs.emplace_back());
      }
      if (key == "events" && value != "[]") {
        read_member(last_member(value), "time_ms", status.events.emplace_back().time_ms);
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
