#include "launcher/provenance/continuation.h"

#include <algorithm>
#include <ranges>

#include "base/clock.h"
#include "base/outage.h"
#include "base/text.h"
#include "launcher/host/tool.h"
#include "launcher/provenance/default_folder.h"
#include "launcher/provenance/file_kinds.h"
#include "launcher/provenance/purpose.h"
#include "launcher/queue/lookup.h"

namespace sgang::provenance {
namespace {

std::string some_of(std::vector<std::string> names, std::string_view separator) {
  constexpr size_t most = 12;
  if (names.size() > most) {
    names[most - 1] = fmt::format("and {} more", names.size() - most + 1);
    names.resize(most);
  }
  return join(names, separator);
}

// The Slurm job whose batch script this process belongs to, if any.
std::string batch_job() {
  return get_env("ENVIRONMENT") == "BATCH" ? get_env("SLURM_JOB_ID").value_or("") : "";
}

// What stands in the way of going on from the work of `entry` with this request.
std::vector<std::string> changes_since(const Entry& entry, Request request) {
  // A batch script that Slurm has requeued is the same, whatever it computes for a step this time.
  if (!entry.slurm_job.empty() && entry.slurm_job == batch_job() &&
      get_env("SLURM_RESTART_COUNT").value_or("") != entry.requeues &&
      entry.request.settings.contains("command")) {
    request.settings["command"] = entry.request.settings.at("command");
  }
  std::vector<std::string> lines = changed_settings(entry.request, request);
  std::vector<std::string> files = changed_code(entry.request, request);
  // Until a run has ended, its outputs cannot be told from its inputs.
  std::erase_if(files, [&](const std::string& file) {
    return !entry.finished && !request.configs.contains(file) &&
           !(entry.ended && request.inputs.contains(file));
  });
  if (files.empty()) return lines;
  lines.push_back((entry.finished ? "it had finished, and since then this has changed: "
                                  : "this has changed: ") +
                  some_of(files, ", "));
  return lines;
}

Stage stage_of(const Request& request) {
  return {request.program, spec::value_of(request.settings, "command")};
}

// Those that the batch scripts of these Slurm jobs have run.
std::set<Stage> stages_of(const History& history, const std::set<std::string>& scripts) {
  std::set<Stage> stages;
  for (const Entry& entry : history) {
    if (entry.slurm_job.empty() || !scripts.contains(entry.slurm_job)) continue;
    stages.insert(stage_of(entry.request));
    stages.insert(entry.earlier_stages.begin(), entry.earlier_stages.end());
  }
  return stages;
}

bool trained(const Entry& entry) { return trains(entry.name, entry.request, entry.other_command); }

}  // namespace

Continuation::Continuation(const spec::Submission& submission, store::Owner owner,
                           const fs::path& directory, std::function<Request()> request)
    : submission_(submission),
      job_(submission.job),
      owner_(std::move(owner)),
      folder_(job_, directory),
      make_request_(std::move(request)) {}

const Request& Continuation::request() {
  if (!request_) request_ = make_request_();
  return *request_;
}

History Continuation::known_history(const Contents& contents, bool again) {
  if (contents.fingerprint.empty()) return {};
  History history = load_history(folder_);
  if (history.empty()) history = recover_history(folder_, contents, again ? "" : submission_.id);
  if (submission_.other_command) note_stages(history);
  return history;
}

void Continuation::note_stages(const History& history) {
  std::set<std::string> scripts{batch_job()};
  for (const Entry& entry : history) {
    if (does_the_same(entry) || entry.earlier_stages.contains(stage_of(request())))
      scripts.insert(entry.slurm_job);
  }
  for (const auto& [program, command] : stages_of(history, scripts)) stages_.insert(program);
}

bool Continuation::is_ours(const Entry& entry) const {
  // A project that is moved or copied takes along the checkpoints that are in it.
  const bool came_along =
      entry.directory != folder_.identity() && host::lies_in(folder_.identity(), owner_.project);
  return came_along || entry.owner().same_as(owner_);
}

bool Continuation::does_the_same(const Entry& entry) {
  const bool alike = entry.name == job_.name || (entry.takes_steps && job_.takes_steps());
  return (alike && !entry.other_command && !submission_.other_command) ||
         entry.request.program == request().program;
}

bool Continuation::continues(const Entry& entry) {
  if (does_the_same(entry)) return true;
  // A copy of a script finds the checkpoints of the original.
  return !stages_.contains(entry.request.program) && entry.takes_steps == job_.takes_steps() &&
         trained(entry) && trains(job_.name, request(), submission_.other_command);
}

bool Continuation::began(const History& makers) {
  const Entry& first = makers.front();
  return does_the_same(first) || (is_ours(first) && first.name == job_.name &&
                                  trains(job_.name, request(), submission_.other_command));
}

const Entry* Continuation::predecessor(const History& makers) {
  for (const Entry& entry : std::views::reverse(makers)) {
    if (continues(entry)) return &entry;
  }
  // No program takes up another project's directory unasked.
  return !makers.empty() && !is_ours(makers.front()) ? &makers.front() : nullptr;
}

std::vector<std::string> Continuation::differences(const Entry& entry) {
  if (is_ours(entry)) return changes_since(entry, request());
  return {fmt::format("that job was of {}, and this one is of {}", entry.owner().text(),
                      owner_.text())};
}

void Continuation::require_none_inside() const {
  for (const fs::path& inner : folder_.folders_to_move()) {
    const std::optional<Entry> user = last_user_of(inner);
    if (!user || (user->name == job_.name && user->owner().same_as(owner_))) continue;
    throw InputError(
        "--fresh would move aside {}, which has the checkpoints of {} of {}; give this job a "
        "checkpoint.dir of its own",
        inner.native(), user->name, user->owner().text());
  }
}

void Continuation::require_own(const History& makers) {
  const Entry* const last = predecessor(makers);
  const Entry* theirs = nullptr;
  if (last != nullptr && !is_ours(*last) && last->directory == folder_.identity()) {
    const bool may_return =
        last->project != owner_.project
            ? fs::exists(last->project)
            : queue::other_cluster_of(store::Record(store::jobs() / last->record)).has_value();
    if (may_return) theirs = last;
  } else if (!makers.empty() && !began(makers)) {
    theirs = &makers.front();
  }
  if (theirs == nullptr) return;
  throw InputError(
      "--fresh would move aside the checkpoints in {}, which are those of {} of {}; give this job "
      "a checkpoint.dir of its own",
      folder_.path().native(), theirs->name, theirs->owner().text());
}

void Continuation::refuse(const History& makers, const Entry& entry,
                          const std::vector<std::string>& lines) {
  const bool own = is_ours(entry) && entry.name == job_.name && began(makers);
  throw InputError(
      "this job differs from the earlier job named {} that wrote to {}:\n  {}\n"
      "Submit it with --resume to continue from what is there, {}.",
      entry.name, folder_.path().native(), some_of(lines, "\n  "),
      own ? "or with --fresh to move it aside and start again"
          : "or give this job a checkpoint.dir of its own");
}

bool Continuation::check() {
  const Contents contents = folder_.contents();
  if (contents.fingerprint.empty()) return false;
  if (submission_.resume) return true;
  const History makers = makers_of(known_history(contents, false), contents);
  if (submission_.fresh) {
    require_own(makers);
    folder_.require_movable();
    require_none_inside();
    return false;
  }
  if (const Entry* const last = predecessor(makers)) {
    if (const auto lines = differences(*last); !lines.empty()) refuse(makers, *last, lines);
  }
  return true;
}

bool Continuation::has_begun() const {
  return !submission_.id.empty() &&
         std::ranges::count(load_history(folder_), submission_.id, &Entry::record) > 0;
}

std::optional<fs::path> Continuation::move_aside() {
  check();
  auto aside = folder_.move_aside();
  if (aside) move_history(folder_.path(), *aside);
  forget_history(folder_.path());
  forget_history(folder_.identity());
  return aside;
}

std::vector<std::string> Continuation::note_changed_code(const Entry& entry) {
  const std::vector<std::string> files = changed_code(entry.request, request());
  if (files.empty()) return {};
  return {"the code has changed since the checkpoint: " + some_of(files, ", ")};
}

Continuation::Start Continuation::start_after(const History& makers, bool again) {
  if (makers.empty()) return {};
  const Entry* const last = predecessor(makers);
  if (last == nullptr) {
    return {{fmt::format("{} holds the work of {}", folder_.path().native(), makers.back().name)}};
  }
  std::vector<std::string> lines = differences(*last);
  // A plain command that has finished has nothing left to do, however this run of it ends.
  if (lines.empty()) return {note_changed_code(*last), last->finished && !job_.takes_steps()};
  // When a plain command starts again, it may have made its project's changes itself.
  const bool accepted = again ? !job_.takes_steps() && is_ours(*last) : submission_.resume;
  if (!accepted) refuse(makers, *last, lines);
  for (std::string& line : lines) line.insert(0, "resumed after a change: ");
  return {std::move(lines)};
}

void Continuation::keep_unsaved_training(History all, const Contents& contents, History& makers) {
  const auto wrote = std::find_if(all.rbegin(), all.rend(), [&](const Entry& entry) {
    return entry.found != contents.fingerprint;
  });
  for (Entry& entry : std::ranges::subrange(wrote.base(), all.end())) {
    const bool kept = !makers.empty() && makers.back().started_ms == entry.started_ms;
    if (!kept && !entry.ended && is_ours(entry) && trained(entry) && !continues(entry))
      makers.push_back(std::move(entry));
  }
}

Entry Continuation::new_entry(const Contents& contents) {
  return {.name = job_.name,
          .record = submission_.id,
          .cluster = owner_.cluster,
          .project = owner_.project,
          .directory = folder_.identity(),
          .started_ms = unix_ms(),
          .request = request(),
          .commit = commit_at(owner_.project),
          .snapshot = job_.snapshot,
          .found = contents.fingerprint,
          .steps_before = contents.step,
          .takes_steps = job_.takes_steps(),
          .other_command = submission_.other_command,
          .slurm_job = batch_job(),
          .requeues = get_env("SLURM_RESTART_COUNT").value_or("")};
}

std::vector<std::string> Continuation::reopen(History history) {
  Entry& own = history.back();
  std::vector<std::string> notes = note_changed_code(own);
  own.request.code = request().code;
  own.ended = false;
  save_history(folder_, job_, history);
  return notes;
}

std::vector<std::string> Continuation::begin(bool again) {
  const Contents contents = folder_.contents();
  History known = known_history(contents, again);
  if (!submission_.id.empty() && !known.empty() && known.back().record == submission_.id) {
    return reopen(std::move(known));
  }
  History all = contents.fingerprint.empty() ? load_history(folder_) : known;
  History history = makers_of(std::move(known), contents);
  Start start = start_after(history, again);
  Entry entry = new_entry(contents);
  entry.finished = start.finished;
  entry.earlier_stages = stages_of(all, {batch_job()});
  keep_unsaved_training(std::move(all), contents, history);
  history.push_back(std::move(entry));
  save_history(folder_, job_, history);
  return std::move(start.notes);
}

void Continuation::end(bool succeeded, bool loaded) {
  if (job_.takes_steps()) require_reachable(folder_.path());
  History history = load_history(folder_);
  const auto newest_first = std::views::reverse(history);
  const auto own = std::ranges::find(newest_first, submission_.id, &Entry::record);
  if (own == newest_first.end()) return;
  // What has been written as it ran was its output, unless it is of a kind that people edit.
  for (const std::string& file : changed_code(own->request, make_request_())) {
    if (!is_code(file) && !own->request.configs.contains(file)) own->request.code.erase(file);
  }
  own->ended = true;
  own->finished |= succeeded;

  const Contents contents = folder_.contents();
  const auto latest = [&](const auto& fits) {
    return std::find_if(std::next(own), newest_first.end(), fits);
  };
  if (submission_.other_command) note_stages(history);
  auto before = latest([&](const Entry& entry) { return continues(entry); });
  // A stage that has never taken a step has only the weights of an earlier stage.
  if (before == newest_first.end() && loaded) {
    before = latest([&](const Entry& entry) {
      return stages_.contains(entry.request.program) && trained(entry);
    });
  }
  if (succeeded && own->found == contents.fingerprint && before != newest_first.end()) {
    const std::vector<std::string> changes = changes_since(*before, own->request);
    const bool only_reads = submission_.other_command &&
                            (!trained(*own) || turns_from_training(before->request, own->request));
    // A rescued Trainer's steps leave no trace in the fingerprint.
    const bool shows_steps = job_.stepping && (loaded || contents.step);
    if (shows_steps && !changes.empty() && !only_reads) {
      throw InputError(
          "it took no step, so its weights are those of another request: {}; let it train for "
          "longer, or pass --fresh",
          some_of(changes, "; "));
    }
    // This run only completed what the previous one had saved, so that one's entry takes its code.
    if (changes.empty() && is_ours(*before) && does_the_same(*before)) {
      before->finished = true;
      before->request = own->request;
    }
  }
  save_history(folder_, job_, history);
  history = makers_of(std::move(history), contents);
  if (!contents.step && !history.empty() && !is_default_place(folder_.identity())) {
    remember_for_copies(folder_, std::move(history));
  }
}

}  // namespace sgang::provenance
