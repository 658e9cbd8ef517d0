#include "launcher/rank/rescue/holdings.h"

#include <algorithm>
#include <map>
#include <ranges>

namespace sgang::rank::rescue {
namespace {

struct Held {
  Label label;
  int agent = 0;
};
using ByRank = std::map<int, Held>;

std::vector<int> agents_of(const ByRank& held) {
  std::vector<int> agents;
  for (const auto& [rank, one] : held) agents.push_back(one.agent);
  return agents;
}

// The copies that were made after the same number of updates.
std::optional<Choice> cover_ranks(const std::vector<Held>& copies) {
  const auto order = [](const Held& one) {
    return std::pair(one.label.replicated, one.label.mark);
  };
  const Label& best = std::ranges::max_element(copies, {}, order)->label;
  Choice choice{.copy = best};
  ByRank own;
  for (const Held& copy : copies) {
    if (best.replicated && order(copy) == order({best})) choice.copies.push_back(copy.agent);
    const auto [known, fresh] = own.try_emplace(copy.label.rank, copy);
    if (!fresh && copy.label.mark > known->second.label.mark) known->second = copy;
  }
  if (best.replicated) return choice;
  if (std::cmp_not_equal(own.size(), best.ranks)) return std::nullopt;
  choice.copies = agents_of(own);
  for (const auto& [rank, copy] : own) {
    if (copy.label.mark < choice.copy.mark) choice.copy = copy.label;
  }
  return choice;
}

}  // namespace

std::optional<Choice> choose(const std::vector<Holdings>& agents, uint64_t loop) {
  using Moment = std::pair<int, uint64_t>;  // an attempt, and its updates or a mark
  std::map<Moment, std::vector<Held>> copies;
  std::map<Moment, ByRank> commits;
  for (int agent = 0; agent < std::ssize(agents); ++agent) {
    for (const Label& label : agents[agent].copies) {
      if (label.loop == loop) copies[{label.attempt, label.updates}].push_back({label, agent});
    }
    for (const Label& label : agents[agent].commits) {
      if (label.loop != loop || label.rank < 0 || label.rank >= label.ranks) continue;
      ByRank& ranks = commits[{label.attempt, label.mark}];
      // A rank's own agent has its last notes, which may have yet to reach the partner.
      const auto [known, fresh] = ranks.try_emplace(label.rank, Held{label, agent});
      if (!fresh && agents[agent].is_home_of(label.rank)) known->second.agent = agent;
    }
  }
  for (const auto& [moment, held] : std::views::reverse(copies)) {
    std::optional<Choice> choice = cover_ranks(held);
    if (!choice) continue;
    for (const auto& [at, ranks] : std::views::reverse(commits)) {
      if (at.first != moment.first || at.second > choice->copy.mark ||
          std::cmp_not_equal(ranks.size(), choice->copy.ranks)) {
        continue;
      }
      const auto is_elsewhere = [&first = ranks.begin()->second.label](const auto& other) {
        return other.second.label.updates != first.updates;
      };
      if (std::ranges::any_of(ranks, is_elsewhere)) continue;
      // The notes that follow a commit are kept only while it is among the last few.
      if (at.second + most_replayed_commits < choice->copy.mark) break;
      choice->mark = at.second;
      choice->notes = agents_of(ranks);
      return choice;
    }
  }
  return std::nullopt;
}

}  // namespace sgang::rank::rescue
