#include "launcher/supervisor/roster.h"

#include <algorithm>
#include <ranges>

#include "engine/config/config.h"

namespace sgang::supervisor {

void Roster::add(MemberId id, std::string name) { members_[id] = {.name = std::move(name)}; }

uint64_t Roster::assume_generation() {
  for (auto& [id, entry] : members_) {
    entry.phase = Phase::working;
    entry.veteran = true;
  }
  return ++generation_;
}

void Roster::adopt(MemberId id, std::string name, uint64_t generation) {
  members_[id] = {
      .name = std::move(name), .phase = Phase::aborting, .veteran = true, .has_state = true};
  generation_ = std::max(generation_, generation);
  if (generation != 0) {
    post(id, protocol::Abort{generation, 0, "the supervisor was replaced"});
  }
}

void Roster::ready(MemberId id, std::string address, const std::string& cause) {
  const auto it = members_.find(id);
  if (it == members_.end()) return post(id, protocol::Dismiss{});
  Entry& entry = it->second;
  const bool was_inside = inside(entry);
  entry.phase = Phase::waiting;
  entry.address = std::move(address);
  // Without a cause it left at a step boundary that all agreed on, and the rest will follow.
  if (was_inside && !cause.empty()) abort(0, cause);
  advance();
}

void Roster::lose(MemberId id, const std::string& reason) {
  const auto gone = members_.extract(id);
  if (!gone) return;
  // One that has left may still owe its peers the last messages of the step.
  if (gone.mapped().veteran) abort(id, reason);
  advance();
}

void Roster::retire(MemberId id) {
  if (const auto it = members_.find(id); it != members_.end()) it->second.retiring = true;
  advance();
}

void Roster::confirm(uint64_t generation) {
  if (generation != generation_) return;
  for (auto& [id, entry] : members_) entry.has_state |= entry.veteran;
  advance();
}

void Roster::set_quorum(size_t members, int servers) {
  quorum_ = members;
  servers_ = servers;
  advance();
}

void Roster::close() {
  closed_ = true;
  advance();
}

bool Roster::veteran(MemberId id) const {
  const auto it = members_.find(id);
  return it != members_.end() && it->second.veteran;
}

void Roster::post(MemberId to, protocol::Message message) {
  letters_.push_back({to, std::make_shared<const protocol::Message>(std::move(message))});
}

void Roster::abort(MemberId lost, const std::string& reason) {
  for (auto& [id, entry] : members_) {
    if (!inside(entry) || entry.phase == Phase::aborting) continue;
    entry.phase = Phase::aborting;
    post(id, protocol::Abort{generation_, lost, reason});
  }
}

void Roster::dismiss_if(bool (*unwanted)(const Entry&)) {
  std::erase_if(members_, [&](const auto& member) {
    const bool goes = member.second.phase == Phase::waiting && unwanted(member.second);
    if (goes) post(member.first, protocol::Dismiss{});
    return goes;
  });
}

void Roster::advance() {
  const auto any = [&](auto test) {
    return std::ranges::any_of(members_ | std::views::values, test);
  };
  if (closed_) return dismiss_if([](const Entry&) { return true; });
  dismiss_if([](const Entry& e) { return e.retiring && !e.veteran; });
  // The last holders of the state stay for one more generation, to hand it on.
  const bool state_stays = any([](const Entry& e) { return e.has_state && !e.retiring; });

  if (any(inside)) {
    const bool joiner = any([](const Entry& e) { return e.phase == Phase::waiting && !e.veteran; });
    const bool leaver = state_stays && any([](const Entry& e) { return e.retiring && e.veteran; });
    for (auto& [id, entry] : members_) {
      if (!(joiner || leaver) || entry.phase != Phase::working) continue;
      entry.phase = Phase::regrouping;
      post(id, protocol::Regroup{generation_});
    }
    return;
  }

  if (state_stays) dismiss_if([](const Entry& e) { return e.retiring; });
  comm::Generation next{.number = generation_ + 1};
  for (const auto& [id, entry] : members_) {
    if (entry.phase == Phase::waiting) next.members.push_back({id, entry.name, entry.address});
  }
  if (next.members.empty() || next.members.size() < quorum_) return;
  // Fewer would each need more memory than they were given.
  if (std::ranges::count_if(next.members, engine::is_server, &comm::Member::name) < servers_)
    return;
  generation_ = next.number;
  const auto issue = std::make_shared<const protocol::Message>(protocol::Issue{next});
  for (const comm::Member& member : next.members) {
    Entry& entry = members_[member.id];
    entry.phase = Phase::working;
    entry.veteran = true;
    letters_.push_back({member.id, issue});
  }
}

}  // namespace sgang::supervisor
