#include "launcher/job/job_spec.h"

#include <algorithm>
#include <cctype>
#include <csignal>
#include <set>

namespace sgang::spec {

std::optional<Gpus> Gpus::parse(const std::string& text) {
  const size_t colon = text.rfind(':');
  const auto count = parse_whole(text.substr(colon + 1));
  const std::string type = colon == std::string::npos ? "" : text.substr(0, colon);
  if (!count || *count > 1'000'000 || colon == 0 ||
      type.find_first_of(" \t\r\n,:") != std::string::npos) {
    return std::nullopt;
  }
  return Gpus{static_cast<int>(*count), type};
}

const SlurmOption* find_option(const SlurmOptions& options, std::string_view name) {
  const auto it = std::ranges::find(options, name, &SlurmOption::name);
  return it == options.end() ? nullptr : &*it;
}

const std::map<std::string, int>& warning_signals() {
  static const std::map<std::string, int> signals{{"HUP", SIGHUP},   {"INT", SIGINT},
                                                  {"TERM", SIGTERM}, {"URG", SIGURG},
                                                  {"USR1", SIGUSR1}, {"USR2", SIGUSR2}};
  return signals;
}

std::vector<std::string*> paths_in(engine::TrainConfig& train) {
  std::vector<std::string*> paths{&train.data, &train.test_data, &train.bert.pretrained,
                                  &train.bert.vocabulary, &train.model.library};
  std::erase_if(paths, [](const std::string* path) { return path->empty(); });
  return paths;
}

bool Role::can_share_with(const Role& other) const {
  return nodes == 0 && other.nodes == 0 && cpus == other.cpus && gpus == other.gpus &&
         memory == other.memory && slurm == other.slurm;
}

Variables JobSpec::env_of(const Role& role) const {
  Variables all = env;
  all.insert(all.end(), role.env.begin(), role.env.end());
  return all;
}

SecretVariables JobSpec::secrets_of(const Role& role) const {
  SecretVariables all = secrets;
  all.insert(all.end(), role.secrets.begin(), role.secrets.end());
  return all;
}

std::vector<Volume> JobSpec::volumes_of(const Role& role) const {
  std::vector<Volume> all = role.volumes;
  std::set<std::string_view> taken;
  for (const Volume& volume : role.volumes) taken.insert(volume.mount);
  for (const Volume& volume : volumes) {
    if (taken.insert(volume.mount).second) all.push_back(volume);
  }
  return all;
}

std::optional<PortRange> PortRange::parse(std::string_view text) {
  const std::vector<std::string> ends = split(text, '-');
  if (ends.size() != 2) return std::nullopt;
  const auto first = to_number<uint16_t>(trim(ends[0]));
  const auto last = to_number<uint16_t>(trim(ends[1]));
  if (!first || !last || *first > *last || (*first == 0 && *last != 0)) return std::nullopt;
  return PortRange{*first, *last};
}

std::string PortRange::text() const { return fmt::format("{}-{}", first, last); }

bool JobSpec::allows_recovery_in_place() const {
  return train || (roles.size() == 1 && !per_node && !once && success == "all" &&
                   restart_policy(roles.front()) != RestartPolicy::always &&
                   restart.signal == "TERM" && restart.requeue_on_exit.empty());
}

bool JobSpec::allows_rescue() const {
  return restart.rescue && !train && roles.size() == 1 && !once && success == "all" &&
         restart_policy(roles.front()) != RestartPolicy::always;
}

int JobSpec::ranks() const {
  int total = 0;
  for (const Role& role : roles) total += role.tasks();
  return total;
}

int JobSpec::least_ranks() const {
  int total = 0;
  for (const Role& role : roles) total += role.least_tasks();
  return total;
}

int JobSpec::servers() const {
  return train && roles.back().name == engine::server_role ? roles.back().tasks() : 0;
}

bool JobSpec::heterogeneous() const {
  return std::ranges::any_of(roles.begin() + 1, roles.end(), [this](const Role& role) {
    return !role.can_share_with(roles.front());
  });
}

bool decides_success(const JobSpec& job, const Role& role, int index) {
  if (job.success == "all") return job.restart_policy(role) != RestartPolicy::always;
  return job.success == role.name || job.success == fmt::format("{}-{}", role.name, index);
}

bool is_name(std::string_view name) {
  const auto plain = [](unsigned char c) { return std::isalnum(c) != 0; };
  return !name.empty() && name.size() <= 64 && plain(name[0]) &&
         std::ranges::all_of(name,
                             [&](char c) { return plain(c) || c == '.' || c == '_' || c == '-'; });
}

}  // namespace sgang::spec
