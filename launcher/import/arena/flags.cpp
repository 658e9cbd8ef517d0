#include "launcher/import/arena/flags.h"

#include <algorithm>
#include <array>
#include <map>

#include "base/text.h"

namespace sgang::import {
namespace {

struct IdleFlags {
  std::string_view values;
  std::string_view switches;
  std::string_view why;
};

constexpr std::array<IdleFlags, 9> idle_flags{{
    {"selector toleration worker-selector chief-selector evaluator-selector ps-selector "
     "launcher-selector worker-affinity-policy worker-affinity-constraint ps-affinity-policy "
     "ps-affinity-constraint",
     "gputopology spot-instance",
     "Slurm places the job; choose with --set slurm.partition=... or slurm.constraint=..."},
    {"priority", "", "use --set slurm.qos=..."},
    {"scheduler starting-timeout max-wait-time role-sequence", "gang queue",
     "Slurm queues the job, and starts all of it at once"},
    {"ps-port worker-port chief-port", "", "ports are chosen on the nodes"},
    {"ssh-port ssh-secret", "mounts-on-launcher",
     "Slurm starts the ranks, with no launcher or ssh"},
    {"share-memory", "hostNetwork hostIPC hostPID", "the ranks share their node's"},
    {"", "rdma", "RDMA is used where the nodes have it; --set fabric=infiniband insists on it"},
    {"image-pull-secret image-pull-secrets", "",
     "give a registry's login with --set image.username=... and image.password=..."},
    {"annotation label launcher-annotation worker-annotation image-pull-policy sync-image "
     "tensorboard-image clean-task-policy ttl-after-finished model-name model-source namespace "
     "arena-namespace config loglevel",
     "pprof trace helm-binary", "it has no meaning under Slurm"},
}};

const std::vector<std::string>& role_flags() {
  static const Words names = [] {
    Words all;
    for (const char* role : {"worker", "ps", "chief", "evaluator"}) {
      for (const char* what : {"cpu", "cpu-limit", "memory", "memory-limit"}) {
        all.push_back(fmt::format("{}-{}", role, what));
      }
    }
    return all;
  }();
  return names;
}

// By name, and whether each is a switch.
std::map<std::string, bool> known_flags(const std::vector<ArenaFlag>& own) {
  std::map<std::string, bool> known;
  for (const auto* flags : {&arena_flags(), &own}) {
    for (const ArenaFlag& flag : *flags) known.emplace(flag.name, flag.is_switch);
  }
  for (const std::string& name : role_flags()) known[name] = false;
  for (const IdleFlags& group : idle_flags) {
    for (const std::string& name : split(group.values, ' ')) known[name] = false;
    for (const std::string& name : split(group.switches, ' ')) known[name] = true;
  }
  known.erase("");
  return known;
}

// The name as typed, and the value if it is in the same word.
std::pair<std::string, std::optional<std::string>> split_flag(const std::string& word) {
  static const std::map<char, std::string> letters{
      {'e', "env"},      {'d', "data"},      {'a', "annotation"}, {'l', "label"},
      {'p', "priority"}, {'n', "namespace"}, {'f', "manifest"},   {'h', "help"}};
  if (word[1] != '-' && letters.contains(word[1])) {
    const std::string name = "--" + letters.at(word[1]);
    if (word.size() == 2) return {name, std::nullopt};
    return {name, word.substr(word[2] == '=' ? 3 : 2)};
  }
  const size_t equals = word.find('=');
  if (equals == std::string::npos) return {word, std::nullopt};
  return {word.substr(0, equals), word.substr(equals + 1)};
}

void require_kind_we_run(const std::string& typed) {
  static const std::map<std::string, std::string> others{
      {"rayjob", "it needs a Ray cluster"},
      {"sparkjob", "it needs a Spark cluster"},
      {"volcanojob",
       "it is a set of tasks for Volcano's scheduler; write them as a job file's roles"}};
  const std::string kind = arena_kind(typed);
  if (std::ranges::count(arena_kinds(), kind) > 0) return;
  throw InputError("sgang cannot run Arena's kind {}{}", quote(typed),
                   kind.empty() ? "; " + suggest(typed, arena_kinds())
                                : fmt::format(": {}. The kinds that it runs are {}",
                                              others.at(kind), join(arena_kinds(), ", ")));
}

Location at_flag(const std::string& flag) { return {std::make_shared<const std::string>(flag)}; }

}  // namespace

const std::vector<ArenaFlag>& arena_flags() {
  static const std::vector<ArenaFlag> flags{
      {"name", "The job's name. Required"},
      {"image", "The container to run in"},
      {"workers", "How many workers (1)"},
      {"gpus", "GPUs for each worker, chief and evaluator (0)"},
      {"cpu", "CPUs for each worker; for tfjob, --worker-cpu, --ps-cpu and so on"},
      {"memory", "Memory for each worker; for tfjob, --worker-memory and so on"},
      {"device", "Another resource, as amd.com/gpu=1"},
      {"env", "A variable, as NAME=VALUE; also -e"},
      {"data", "A claim or a volume of the site's, as NAME:/MOUNT; also -d"},
      {"data-dir", "A directory of the nodes, as /PATH or /PATH:/MOUNT"},
      {"config-file", "A file to take along, as FILE:/MOUNT"},
      {"working-dir", "Where the command starts"},
      {"shell", "sh or bash"},
      {"sync-mode", "git or rsync: put --sync-source in code/ under the working directory"},
      {"sync-source", "The repository, or what rsync copies"},
      {"retry", "Restarts before the job fails (0)"},
      {"running-timeout", "The job fails this long after it started"},
      {"tensorboard", "Start TensorBoard beside the job", true},
      {"logdir", "Where its events are (/training_logs)"},
      {"ps", "tfjob: how many parameter servers (0)"},
      {"ps-gpus", "tfjob: GPUs for each server (0)"},
      {"chief", "tfjob: add a chief", true},
      {"evaluator", "tfjob: add an evaluator", true},
      {"worker-image", "tfjob: the workers' own image"},
      {"ps-image", "tfjob: the servers' own image"},
      {"success-policy", "tfjob: ChiefWorker or AllWorkers"},
      {"nproc-per-node", "pytorchjob: processes in each worker"},
      {"min-workers", "etjob: the value of $minWorkers (1)"},
      {"max-workers", "etjob: the value of $maxWorkers (1000)"},
      {"job-restart-policy", "etjob, deepspeedjob: Never or OnFailure"},
      {"job-backoff-limit", "etjob, deepspeedjob: restarts with OnFailure (6)"},
      {"worker-restart-policy", "etjob: Never, OnFailure, Always or ExitCode"}};
  return flags;
}

const Words& arena_kinds() {
  static const Words kinds{"tfjob", "pytorchjob",   "mpijob",       "horovodjob",
                           "etjob", "deepspeedjob", "standalonejob"};
  return kinds;
}

std::string arena_kind(std::string_view word) {
  static const std::map<std::string, std::string> short_names{
      {"mj", "mpijob"},        {"hj", "horovodjob"}, {"dp", "deepspeedjob"},
      {"sj", "standalonejob"}, {"rj", "rayjob"},     {"vj", "volcanojob"}};
  std::string kind = lower(trim(word));
  if (short_names.contains(kind)) kind = short_names.at(kind);
  if (!kind.ends_with("job")) kind += "job";
  const bool known = std::ranges::count(arena_kinds(), kind) > 0;
  return known || is_one_of("rayjob volcanojob sparkjob", kind) ? kind : "";
}

ArenaLine::ArenaLine(const Words& words, const std::vector<ArenaFlag>& own) {
  const std::map<std::string, bool> known = known_flags(own);
  Words rest;
  bool flags_ended = false;
  for (size_t at = 0; at < words.size(); ++at) {
    // Where a line was pasted without its line breaks, each "\" leaves a blank on the next word.
    const std::string word(trim(words[at]));
    if (flags_ended || word.size() < 2 || word[0] != '-') {
      if (word.empty()) continue;
      // At once, since the flags that follow are that kind's own.
      if (rest.empty()) require_kind_we_run(word);
      rest.push_back(word);
      continue;
    }
    if (flags_ended = word == "--"; flags_ended) continue;
    auto [typed, value] = split_flag(word);
    const auto flag = std::ranges::find_if(
        known, [name = folded(typed)](const auto& entry) { return folded(entry.first) == name; });
    if (flag == known.end()) {
      // Flags may stand before their kind.
      const auto kind = std::find_if(words.begin() + static_cast<std::ptrdiff_t>(at), words.end(),
                                     [](auto& one) { return !arena_kind(one).empty(); });
      if (rest.empty() && kind != words.end()) require_kind_we_run(*kind);
      Words names;
      for (const auto& [name, is_switch] : known) names.push_back("--" + name);
      const auto meant = nearest(typed, names);
      throw InputError("Arena has no flag {}; {}", quote(typed),
                       rest.size() > 1 ? "put the whole command in quotes"
                       : meant         ? "did you mean " + *meant + "?"
                                       : "see `sgang submit tfjob --help`");
    }
    // Arena's own help has `--hostNetwork true`, which would start the command with "true".
    const bool spelled = at + 2 < words.size() && is_one_of("true false", words[at + 1]);
    if (!value && (!flag->second || spelled)) {
      if (at + 1 == words.size()) throw InputError("{} needs a value", typed);
      value = words[++at];
    }
    given_.push_back({flag->first, scalar(at_flag(typed), value.value_or("true"))});
    if (!is_utf8(given_.back().value.text)) at_flag(typed).refuse("the value is not UTF-8");
  }
  if (rest.empty()) require_kind_we_run("");
  kind_ = arena_kind(rest[0]);
  command_ = scalar(at_flag("the command"), join({rest.begin() + 1, rest.end()}, " "));
  if (!is_utf8(command_.text)) command_.location.refuse("it is not UTF-8");
}

std::vector<Field> ArenaLine::take_all(std::string_view flag) {
  std::vector<Field> values;
  for (Given& given : given_) {
    if (given.name != flag) continue;
    given.taken = true;
    values.emplace_back(given.value, "it");
  }
  return values;
}

std::optional<Field> ArenaLine::take(std::string_view flag) {
  const std::vector<Field> values = take_all(flag);
  return values.empty() || values.back().text().empty() ? std::nullopt
                                                        : std::optional(values.back());
}

bool ArenaLine::is_on(std::string_view flag) {
  const auto value = take(flag);
  if (!value || is_one_of("0 f", lower(value->text()))) return false;
  return is_one_of("1 t", lower(value->text())) || value->boolean();
}

int ArenaLine::count(std::string_view flag, int least, int most, int fallback) {
  const auto value = take(flag);
  return value ? value->count(least, most) : fallback;
}

void ArenaLine::finish(Warnings& warnings) const {
  for (const Given& given : given_) {
    if (given.taken) continue;
    const auto* const group = std::ranges::find_if(idle_flags, [&](const IdleFlags& one) {
      return is_one_of(one.values, given.name) || is_one_of(one.switches, given.name);
    });
    if (group == idle_flags.end()) given.value.location.refuse("{} has no such flag", kind_);
    warnings.add(given.value.location, fmt::format("it is ignored: {}", group->why));
  }
}

}  // namespace sgang::import
