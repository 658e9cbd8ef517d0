#include "launcher/command/dialects/hosts.h"

#include <algorithm>

#include "base/text.h"

namespace sgang::spec {
namespace {

std::string_view without_comment(std::string_view line) {
  if (line.starts_with("\xEF\xBB\xBF")) line.remove_prefix(3);
  return trim(line.substr(0, line.find('#')));
}

std::string_view host_name_in(std::string_view entry) {
  return entry.substr(0, entry.find_first_of(": \t"));
}

std::optional<int> slots_in(std::string_view entry) {
  std::string rest(entry.substr(host_name_in(entry).size()));
  std::ranges::replace(rest, '\t', ' ');
  if (rest.starts_with(':')) return to_number<int>(trim(split(split(rest, ':')[1], ' ')[0]));
  std::optional<int> slots = 1;
  for (const std::string& word : split(rest, ' ')) {
    if (word.empty()) continue;
    const size_t equals = word.find('=');
    if (equals == word.npos) return std::nullopt;
    if (is_one_of("slots cpu count", word.substr(0, equals)))
      slots = to_number<int>(word.substr(equals + 1));
  }
  return slots;
}

// `where` names an entry by its number.
std::vector<LauncherHost> read_hosts(LauncherReader& reader, const std::string& text,
                                     char separator,
                                     const std::function<std::string(size_t)>& where) {
  std::vector<LauncherHost> hosts;
  std::map<std::string, size_t, std::less<>> places;
  size_t number = 0;
  for (const std::string& line : split(text, separator)) {
    ++number;
    const std::string_view entry = without_comment(line);
    if (entry.empty()) continue;
    const auto slots = slots_in(entry);
    if (!slots || *slots < 0 || host_name_in(entry).empty() || !is_utf8(entry) ||
        entry.find('\0') != entry.npos) {
      reader.reject("{}: {} is not a host with a number of slots", where(number), quote(entry));
      return {};
    }
    const auto [place, fresh] = places.emplace(host_name_in(entry), hosts.size());
    if (fresh) hosts.push_back({place->first});
    int& total = hosts[place->second].ranks;
    total = std::min(total + std::min(*slots, LauncherReader::most), LauncherReader::most);
  }
  if (hosts.empty()) reader.reject("{}: there is no host", where(1));
  return hosts;
}

}  // namespace

std::vector<LauncherHost> hosts_in_list(LauncherReader& reader, std::string_view option) {
  std::vector<std::string> lists;
  for (const LauncherOption& given : reader.launcher.options) {
    if (given.name != option) continue;
    // mpirun joins them, and for argparse the last wins.
    if (reader.launcher.kind != Launcher::Kind::mpirun) lists.clear();
    lists.push_back(given.value());
  }
  const std::string list = join(lists, ",");
  reader.launcher.counts_by_variable |= !reader.is_known(list);
  if (lists.empty() || !reader.is_known(list)) return {};
  return read_hosts(reader, list, ',', [&](size_t) {
    return fmt::format("{}'s {}", reader.launcher.name, reader.launcher.spelling(option));
  });
}

std::vector<LauncherHost> hosts_in_file(LauncherReader& reader, std::string_view option) {
  const auto text = reader.file(option);
  if (!text) return {};
  return read_hosts(reader, *text, '\n', [&](size_t line) {
    return fmt::format("the host file {}:{}", *reader.value(option), line);
  });
}

void fill_hosts(Launcher& launcher, const std::vector<LauncherHost>& slots) {
  if (slots.empty()) {
    if (launcher.per_node != 0 && launcher.ranks != 0 && launcher.ranks < launcher.per_node)
      launcher.per_node = launcher.ranks;
    return;
  }
  const int wanted = launcher.ranks != 0 ? launcher.ranks : LauncherReader::most;
  int total = 0;
  for (LauncherHost host : slots) {
    host.ranks = std::min(launcher.per_node != 0 ? launcher.per_node : host.ranks, wanted - total);
    if (host.ranks > 0) total += launcher.hosts.emplace_back(std::move(host)).ranks;
  }
  launcher.nodes = static_cast<int>(launcher.hosts.size());
  if (launcher.ranks == 0) launcher.ranks = total;
  // More ranks than slots are shared out evenly.
  for (int i = 0; i < launcher.nodes; ++i) {
    const int more = launcher.ranks - total;
    launcher.hosts[i].ranks += more / launcher.nodes + (i < more % launcher.nodes ? 1 : 0);
  }
  const bool even = launcher.nodes != 0 && !launcher.has_uneven_hosts();
  launcher.per_node = even ? launcher.hosts[0].ranks : 0;
}

std::string with_host_names(std::string_view text, char separator,
                            const std::map<std::string, std::string>& names) {
  std::vector<std::string> entries;
  for (const std::string& line : split(text, separator)) {
    const std::string_view entry = without_comment(line);
    const auto name = names.find(std::string(host_name_in(entry)));
    if (name != names.end())
      entries.push_back(name->second + std::string(entry.substr(name->first.size())));
  }
  return join(entries, std::string(1, separator));
}

}  // namespace sgang::spec
