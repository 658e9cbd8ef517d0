#include "launcher/import/kubernetes/waits.h"

#include <algorithm>

#include "base/text.h"
#include "launcher/command/shell_commands.h"
#include "launcher/command/shell_script.h"

namespace sgang::import {
namespace {

bool is_probe(const Words& words) {
  const std::string_view program = spec::program_name(words.at(0));
  const auto has = [&](std::string_view names) {
    return std::ranges::any_of(words, [&](auto& word) { return is_one_of(names, word); });
  };
  const auto has_letter = [&](std::string_view letters) {
    return std::ranges::any_of(words, [&](const std::string& word) {
      return word.starts_with('-') && !word.starts_with("--") &&
             word.find_first_of(letters) != word.npos;
    });
  };
  if (is_one_of("nc ncat netcat", program)) return has_letter("z");
  if (program == "wget") return has("--spider -O- -qO- - /dev/null");
  if (program == "curl") {
    return has("/dev/null") ? !has_letter("dFTX")
                            : !has_letter("dFoOTX") && !has("--output --data");
  }
  if (program == "etcdctl") return has("health cluster-health status");
  if (program == "ssh") return is_one_of("true exit hostname", words.back()) || has("echo");
  return is_one_of("dig getent host nslookup ping", program);
}

// Whether it leaves nothing behind, and tells only whether a host answers.
bool has_no_effect(const Words& all, int depth = 0) {
  constexpr int deepest = 4;
  const Words words = spec::without_wrappers(all);
  if (words.empty()) return true;
  const auto call = spec::find_shell_call(words);
  if (!call) {
    return is_probe(words) ||
           is_one_of(
               ": [ [[ awk break cat continue cut date echo exit expr false grep head let "
               "printf read seq set sleep test true wc",
               spec::program_name(words[0]));
  }
  const std::string& text = words[call->script];
  const spec::ShellScript script = spec::parse_script(text);
  bool idle = script.understood && depth < deepest && text.find('`') == text.npos;
  spec::for_each_command(script.body, [&](const spec::ShellCommand& command, const auto&) {
    for (const auto& [how, target] : command.redirections) {
      idle &= how.find('>') == how.npos || target.text.starts_with("/dev/") ||
              is_one_of("1 2 &1 &2", target.text);
    }
    if (command.kind == spec::ShellCommand::Kind::simple)
      idle = idle && has_no_effect(command.texts(), depth + 1);
  });
  for (size_t at = 0; idle && (at = text.find("$(", at)) != text.npos;) {
    at += 2;
    const std::string inner = text.substr(at, text.find(')', at) - at);
    idle = inner.starts_with('(') || has_no_effect({"sh", "-c", inner}, depth + 1);
  }
  return idle;
}

// `whole` asks for the job's name at its start. Otherwise a variable may stand there.
bool is_name_of_pod(std::string_view label, const std::string& job, bool whole) {
  if (whole && !label.starts_with(job + "-")) return false;
  const Words parts = split(label.substr(whole ? job.size() : 0), '-');
  for (size_t i = 1; i < (whole ? 2 : parts.size()); ++i) {
    if (parts[i] == "launcher" ||
        (is_one_of("chief evaluator master node ps worker", parts[i]) && i + 1 < parts.size() &&
         (parts[i + 1].empty() || to_number<int>(parts[i + 1])))) {
      return true;
    }
  }
  return false;
}

// With `probed`, the text is known to be about a host, so less of a likeness will do.
std::string cluster_host_in(const std::string& text, const PodContext& context, bool probed) {
  constexpr const char* characters = "abcdefghijklmnopqrstuvwxyz0123456789-.";
  for (size_t end = 0, at = 0; (at = text.find_first_of(characters, end)) != text.npos;) {
    end = std::min(text.find_first_not_of(characters, at), text.size());
    std::string host = text.substr(at, end - at);
    const bool in_url = std::string_view(text).substr(0, at).ends_with("://");
    const bool in_path = !in_url && ((at > 0 && text[at - 1] == '/') || text[end] == '/');
    const std::string label = split(host, '.').front();
    if (host.ends_with(".svc") || host.ends_with(".cluster.local")) return host;
    if (in_path && !probed) continue;
    if (is_name_of_pod(label, context.job.name.text, !probed)) return host;
    if (context.catalog.services.contains(host) && (probed || in_url || text[end] == ':'))
      return host;
  }
  if (text.find("/etc/mpi/") != text.npos) return "the hosts in /etc/mpi";
  return probed && text.find("MASTER_ADDR") != text.npos ? "MASTER_ADDR" : "";
}

}  // namespace

std::string awaited_host(const Pods& container, const PodContext& context) {
  const Node* const command = container.keys.find("command");
  const Node* const args = container.keys.find("args");
  Words words = command ? words_of(*command) : args ? words_of(*args) : Words();
  if (command != nullptr && command->kind == Node::Kind::scalar)
    words = {"sh", "-c", command->text};
  const auto with_values = [&](std::string text) {
    const Words named = spec::names_within(text);
    if (const Node* const env = container.keys.find("env")) {
      for (const Node& variable : env->children) {
        if (std::ranges::count(named, variable.key) > 0) text += " " + variable.text;
      }
    }
    return text;
  };
  const std::string text = with_values(join(words, " "));

  std::vector<Words> commands{words};
  if (const auto call = spec::find_shell_call(words)) {
    for (auto& one : spec::simple_commands(words[call->script])) commands.push_back(one.words);
  }
  bool probes = false;
  std::string host;
  for (const Words& all : commands) {
    const Words one = spec::without_wrappers(all);
    if (one.empty() || !is_probe(one)) continue;
    probes = true;
    if (host.empty()) host = cluster_host_in(with_values(join(one, " ")), context, true);
  }
  const bool idle = !words.empty() && has_no_effect(words);
  // What only prints a name needs no such host.
  if (idle && !probes && text.find("/dev/tcp/") == text.npos) return "";
  if (host.empty()) host = cluster_host_in(text, context, idle);
  if (host.empty() || idle) return host;
  container.command_location().refuse(
      "the init container {} needs {}, and pods and Services have no names here; take out its "
      "wait, "
      "since the ranks are started together, or give it a host that the nodes can reach",
      quote(container.role), host);
}

}  // namespace sgang::import
