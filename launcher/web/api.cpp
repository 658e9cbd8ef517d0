#include "launcher/web/api.h"

#include <algorithm>
#include <deque>
#include <ranges>

#include "base/text.h"
#include "launcher/queue/lookup.h"
#include "launcher/report/figures.h"
#include "launcher/report/job.h"
#include "launcher/report/usage.h"
#include "launcher/store/logs.h"

namespace sgang::web {
namespace {

constexpr size_t most_jobs = 500;
constexpr size_t most_lines = 2000;
constexpr size_t longest_line = 2000;
constexpr size_t most_searched = size_t{256} << 20;

std::string as_seen(std::string_view text) {
  text = report::last_drawn(text);
  return report::printable(text.substr(0, longest_line)) +
         (text.size() > longest_line ? " ..." : "");
}

}  // namespace

store::Record Api::find(const std::string& name) const {
  if (!only_.empty() && name != only_) throw InputError("this viewer shows only {}", only_);
  return queue::find_job(name, queue::Purpose::read).only_record();
}

Json Api::jobs(const std::string& search) {
  Json rows = Json::array();
  if (!only_.empty()) return {{"only", only_}, {"total", 0}, {"jobs", rows}, {"warnings", rows}};
  const std::scoped_lock lock(mutex_);
  report::Listing listing = report::list_jobs(observer_);
  const std::string wanted = lower(trim(search));
  std::erase_if(listing.jobs, [&](const report::Summary& job) {
    return lower(job.name).find(wanted) == std::string::npos &&
           lower(store::name_of(job.state)) != wanted;
  });
  // However old, a job that has not ended is never among those left out.
  for (const bool ended : {false, true}) {
    for (const report::Summary& job : std::views::reverse(listing.jobs)) {
      if (store::has_ended(job.state) == ended && rows.size() < most_jobs) {
        rows.push_back(parse_json(report::as_json(job)));
        rows.back()["shares_name"] = job.shares_name;
      }
    }
  }
  listing.warnings.resize(std::min<size_t>(listing.warnings.size(), 10));
  return {{"only", nullptr},
          {"total", listing.jobs.size()},
          {"jobs", rows},
          {"warnings", listing.warnings}};
}

Json Api::job(const std::string& name) {
  const store::Record record = find(name);
  const queue::Observed observed = [&] {
    const std::scoped_lock lock(mutex_);
    // So that the next request to Slurm covers the list as well.
    const store::Status stored = record.status();
    if (only_.empty() && !store::has_ended(stored.state) && !record.supervised(stored)) {
      report::list_jobs(observer_);
    }
    return observer_.observe({record}).front();
  }();
  Json answer = report::describe(observed);
  answer["history"] = parse_json(store::encode(record.history()));
  answer["log_sources"] = store::log_sources(record);
  return answer;
}

Json Api::logs(const std::string& name, const std::string& source, const std::string& search,
               size_t lines) const {
  store::LogFilter filter{.text = search};
  if (!source.empty()) filter.source = [&](const std::string& found) { return found == source; };
  lines = std::clamp<size_t>(lines, 1, most_lines);
  store::LogReader reader(find(name), filter);
  const bool complete = reader.keep_last(lines, most_searched);
  std::deque<Json> last;
  reader.read([&](const store::LogLine& line) {
    if (last.size() == lines) last.pop_front();
    last.push_back({{"time", line.time}, {"source", line.source}, {"text", as_seen(line.text)}});
  });
  return {{"lines", last}, {"searched_mib", complete ? Json() : Json(most_searched >> 20)}};
}

Json Api::nodes() {
  if (!only_.empty()) throw InputError("this viewer shows only {}", only_);
  const std::scoped_lock lock(mutex_);
  if (!nodes_asked_ || Clock::now() - *nodes_asked_ >= poll_) {
    try {
      nodes_ = slurm::query_nodes();
      nodes_error_.clear();
    } catch (const slurm::Refusal& refusal) {
      nodes_error_ = refusal.what();
    }
    nodes_asked_ = Clock::now();
  }
  return {{"nodes", report::usage_by_node(nodes_, report::list_jobs(observer_).unfinished)},
          {"slurm_error", nodes_error_.empty() ? Json() : Json(nodes_error_)}};
}

}  // namespace sgang::web
