#include "launcher/import/kubernetes/pod_names.h"

#include <algorithm>
#include <cctype>

#include "base/text.h"

namespace sgang::import {
namespace {

constexpr std::string_view host_characters = "abcdefghijklmnopqrstuvwxyz0123456789-.";

enum class NameUse : uint8_t {
  label,  // or a directory's name
  host,
  identity,  // it is compared, or looked up, and an address would not do
};

NameUse use_of_name(std::string_view before, std::string_view after) {
  if (after.size() > 1 && after[0] == ':' &&
      (std::isdigit(static_cast<unsigned char>(after[1])) != 0 || after[1] == '$'))
    return NameUse::host;
  if (before.ends_with("://")) return NameUse::host;
  if (before.ends_with('/') || after.starts_with('/')) return NameUse::label;

  constexpr size_t longest_command = 80;
  std::string command =
      lower(before.substr(before.size() - std::min(before.size(), longest_command)));
  command.erase(0, command.find_last_of(";&|(`\n") + 1);
  const Words words = split(command, ' ');
  const auto runs = [&](std::string_view names) {
    return std::ranges::any_of(words,
                               [&](const std::string& word) { return is_one_of(names, word); });
  };
  after.remove_prefix(std::min(after.find_first_not_of("\"'"), after.size()));
  const bool is_pattern = after.starts_with(')') &&
                          (command.find_first_not_of(" \t\"'") == command.npos || runs("case"));
  if (is_pattern || after.starts_with(" ==") || after.starts_with(" !=") ||
      runs("[ [[ test == != dig getent nslookup scp ssh")) {
    return NameUse::identity;
  }
  if (runs("curl nc ping telnet wget")) return NameUse::host;

  // Find the option that this is a value of, skipping any earlier items of a list.
  if (command.ends_with(',')) command.erase(command.find_last_of("= ") + 1);
  command.erase(command.find_last_not_of("= \"'") + 1);
  if (command.ends_with('s') && !command.ends_with("ss")) command.pop_back();
  const bool named = std::ranges::any_of(
      split("addr address addresse coordinator endpoint head host hostname ip leader master node "
            "nodelist peer server worker",
            ' '),
      [&](const std::string& end) { return command.ends_with(end); });
  return named ? NameUse::host : NameUse::label;
}

class PodNames {
 public:
  PodNames(const std::string& job, const std::vector<Pods>& roles, std::string_view first_address,
           std::string_view infix)
      : prefix_(job + "-"), first_address_(first_address) {
    for (const Pods& pods : roles) roles_.push_back(pods.role + "-" + std::string(infix));
  }

  // `lead` is what introduces the text: a variable's name, or the argument before it.
  void replace(Node& node, const std::string& lead) const {
    const std::string text = lead + " " + node.text;
    std::string result;
    size_t copied = lead.size() + 1;
    for (size_t at = copied; (at = text.find(prefix_, at)) != std::string::npos;) {
      const size_t start = at;
      at = std::min(text.find_first_not_of(host_characters, at + prefix_.size()), text.size());
      const std::string host = text.substr(start, at - start);
      const std::string pod = split(host.substr(prefix_.size()), '.').front();
      if (!is_pod(pod) || host_characters.find(text[start - 1]) != std::string::npos) continue;
      const NameUse use =
          use_of_name(std::string_view(text).substr(0, start), std::string_view(text).substr(at));
      if (use == NameUse::label && host.find(".svc") == std::string::npos) continue;
      if (use == NameUse::identity) {
        node.location.refuse(
            "no host is called {} here; tell the ranks apart by {}, and leave out any wait for the "
            "name, since they start together",
            host, first_address_.empty() ? "TF_CONFIG" : "RANK");
      }
      if (first_address_.empty() || pod != roles_.front() + "0") {
        node.location.refuse(
            "{} is no host's name here; the program must find the other ranks by {}", host,
            first_address_.empty() ? "TF_CONFIG" : "MASTER_ADDR");
      }
      result.append(text, copied, start - copied).append(first_address_);
      copied = at;
    }
    node.text = result.append(text, copied);
  }

 private:
  bool is_pod(const std::string& name) const {
    return std::ranges::any_of(roles_, [&](const std::string& role) {
      return name.starts_with(role) && to_number<int>(name.substr(role.size()));
    });
  }

  std::string prefix_;
  std::string_view first_address_;
  Words roles_;
};

}  // namespace

void replace_pod_names(const std::string& job, std::vector<Pods>& roles,
                       std::string_view first_address, std::string_view infix) {
  const PodNames names(job, roles, first_address, infix);
  for (Pods& pods : roles) {
    for (Node& entry : pods.keys.children) {
      if (!is_one_of("command args env", entry.key)) continue;
      names.replace(entry, "");
      std::string before;
      for (Node& item : entry.children) {
        names.replace(item, entry.key == "env" ? item.key : before);
        before = item.text;
      }
    }
  }
}

}  // namespace sgang::import
