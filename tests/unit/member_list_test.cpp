// How generations travel from the roster to the ranks, and which rank each member gets.

#include "comm/protocol/member_list.h"

#include <algorithm>
#include <set>

#include "base/error.h"
#include "launcher/supervisor/core/roster.h"
#include "support/support.h"

namespace sgang::test {
namespace {

using protocol::ListedMember;
using supervisor::MemberId;
using supervisor::Roster;

std::vector<int> slots_by_rank(const std::vector<int>& slots, int first_server = 100) {
  std::vector<ListedMember> members;
  for (const int slot : slots) members.push_back({slot});
  std::vector<int> ranked;
  for (const ListedMember& member : protocol::in_rank_order(members, first_server))
    ranked.push_back(member.slot);
  return ranked;
}

// A roster whose members all answer at once.
class Job {
 public:
  struct Member {
    MemberId id = 0;
    uint64_t host = 0;
    protocol::MemberList list;
  };

  Job(int slots, size_t addresses_at_once) : roster({{"worker", slots}}, 0, addresses_at_once) {}

  void start(int slot, uint64_t host) {
    members[slot] = {++last_id_, host};
    roster.add(last_id_, slot);
  }
  void kill(int slot) {
    roster.lose(members.at(slot).id, "died");
    members.erase(slot);
  }
  static std::string address_of(MemberId id, uint64_t generation) {
    return fmt::format("{:8} {:4}", id, generation);
  }

  // By slot.
  std::map<int, protocol::Issue> next_generation() {
    roster.set_quorum({members.size()});
    const uint64_t number = roster.generation() + 1;
    for (const auto& [slot, member] : members)
      roster.ready(member.id, {address_of(member.id, number), "", member.host});
    std::map<int, protocol::Issue> issues;
    for (const auto& [to, slot, message] : roster.take_messages()) {
      if (const auto* issue = std::get_if<protocol::Issue>(message.get())) issues[slot] = *issue;
    }
    REQUIRE(issues.size() == members.size());
    return issues;
  }

  Roster roster;
  std::map<int, Member> members;  // by slot

 private:
  MemberId last_id_ = 0;
};

void check_list(const Job& job, const protocol::MemberList& list) {
  std::map<int, uint64_t> keys;
  std::set<uint64_t> hosts;
  std::set<int> slots;
  for (const auto& [slot, id, host] : list.members()) {
    const Job::Member& member = job.members.at(slot);
    if (id != member.id || keys.emplace(host, member.host).first->second != member.host)
      FAIL("slot " << slot << " is listed wrongly");
    hosts.insert(member.host);
    slots.insert(slot);
  }
  REQUIRE(slots.size() == job.members.size());
  REQUIRE(keys.size() == hosts.size());
}

void check_addresses(Job& job, const Job::Member& member, const protocol::Issue& issue,
                     int wanted) {
  job.roster.fetch(member.id, {issue.generation, {wanted}});
  std::vector<protocol::Address> addresses =
      std::get<protocol::Addresses>(*job.roster.take_messages().at(0).message).addresses;
  REQUIRE(addresses.at(0).rank == wanted);
  REQUIRE(issue.addresses.at(0).rank == 0);
  addresses.insert(addresses.end(), issue.addresses.begin(), issue.addresses.end());
  for (const auto& [rank, bytes] : addresses) {
    if (bytes != Job::address_of(member.list.members().at(rank).id, issue.generation))
      FAIL("rank " << rank << " has the wrong address");
  }
}

// Of the first generation, of one after a death, and of one with the replacement.
size_t largest_issue(int size, const std::function<uint64_t(int)>& host_of) {
  Job job(size, 64);
  size_t largest = 0;
  const auto measure = [&] {
    for (const auto& [slot, issue] : job.next_generation()) {
      if (slot % 50 == 11) largest = std::max(largest, protocol::encode(issue).size());
    }
  };
  for (int slot = 0; slot < size; ++slot) job.start(slot, host_of(slot));
  measure();
  job.kill(11);
  measure();
  job.start(11, host_of(11));
  measure();
  return largest;
}

}  // namespace

TEST_CASE("a member keeps its slot as its rank, and the highest fill the holes") {
  using Slots = std::vector<int>;
  CHECK(slots_by_rank({0, 1, 2}) == Slots{0, 1, 2});
  CHECK(slots_by_rank({0, 2, 3, 4}) == Slots{0, 4, 2, 3});
  CHECK(slots_by_rank({1, 2, 3, 4}) == Slots{4, 1, 2, 3});
  CHECK(slots_by_rank({1, 3, 4}) == Slots{4, 1, 3});
  CHECK(slots_by_rank({0, 1, 4, 5}, 4) == Slots{0, 1, 4, 5});
  CHECK(slots_by_rank({1, 2, 3, 4}, 3) == Slots{2, 1, 4, 3});
  CHECK(slots_by_rank({3, 4}, 3) == Slots{3, 4});
}

TEST_CASE("any slots get the ranks below their number, with a worker as rank 0") {
  constexpr int all = 8;
  for (unsigned present = 1; present < 1U << all; ++present) {
    std::vector<int> slots;
    for (int slot = 0; slot < all; ++slot) {
      if ((present >> slot & 1U) != 0) slots.push_back(slot);
    }
    for (int first_server = 1; first_server <= all; ++first_server) {
      CAPTURE(slots, first_server);
      const std::vector<int> ranked = slots_by_rank(slots, first_server);
      REQUIRE(std::ranges::is_permutation(ranked, slots));
      REQUIRE((ranked[0] < first_server) == (slots[0] < first_server));
      for (const int slot : slots)
        REQUIRE((slot >= std::ssize(slots) || ranked[slot] == slot || ranked[0] == slot));
    }
  }
}

TEST_CASE("applying each difference gives every member the supervisor's list") {
  for (uint64_t seed = 0; seed < 150; ++seed) {
    CAPTURE(seed);
    Random random(seed);
    const int slots = random.between(1, 24);
    const size_t bound = random.below(12);
    const int block = random.between(1, 4);
    const int hosts = random.between(1, 6);
    Job job(slots, bound);
    for (int slot = 0; slot < slots; ++slot) job.start(slot, 100 + slot / block % hosts);
    for (int round = 0; round < 6; ++round) {
      for (const auto& [slot, sent] : job.next_generation()) {
        const auto issue = std::get<protocol::Issue>(protocol::decode(protocol::encode(sent)));
        Job::Member& member = job.members[slot];
        REQUIRE(issue.difference.base == member.list.generation());
        REQUIRE(issue.addresses.size() <= std::max<size_t>(bound, 1));
        member.list.apply(issue);
        check_list(job, member.list);
        REQUIRE(member.list.members()[issue.rank].id == member.id);
        check_addresses(job, member, issue, random.between(0, issue.size - 1));
      }
      for (int changes = random.between(0, 6); changes > 0; --changes) {
        const int first = random.between(0, slots - 1);
        const size_t kind = random.below(3);
        for (int slot = first; slot < std::min(slots, first + block); ++slot) {
          if (!job.members.contains(slot)) {
            job.start(slot, 100 + random.below(hosts + 1));
          } else if (kind == 0) {
            job.members[slot].host = 100 + random.below(hosts + 1);
          } else if (job.members.size() > 1) {
            job.kill(slot);
          }
        }
      }
    }
  }
}

TEST_CASE("the bytes that a member is sent do not grow with the job") {
  for (const bool cyclic : {false, true}) {
    const auto largest = [&](int size) {
      return largest_issue(size,
                           [&](int slot) { return 1 + (cyclic ? slot % (size / 8) : slot / 8); });
    };
    // Only the numbers get longer.
    CHECK(largest(8192) < largest(256) + 64);
  }
}

TEST_CASE("an Issue that does not fit a member's list is refused") {
  Job job(3, 64);
  for (int slot = 0; slot < 3; ++slot) job.start(slot, 1);
  protocol::Issue first = job.next_generation()[0];
  const protocol::Issue second = job.next_generation()[0];
  protocol::MemberList list;
  CHECK_THROWS_WITH(list.apply(second), Catch::Contains("difference from 1"));
  list.apply(first);
  CHECK(list.name_of(2) == "worker-2");
  first.difference.added[0].blocks = 1 << 30;
  CHECK_THROWS_AS(list.apply(first), Error);
  list.apply(second);
  CHECK(list.members().size() == 3);
}

TEST_CASE("a quorum can wait for rank 0's replacement") {
  Job job(3, 64);
  for (int slot = 0; slot < 3; ++slot) job.start(slot, 1);
  job.next_generation();
  job.roster.set_quorum({.members = 1, .rank_zero = true});
  job.kill(0);
  job.start(0, 1);
  for (const int slot : {1, 2}) job.roster.ready(job.members[slot].id, {"address", "aborted"});
  CHECK(job.roster.generation() == 1);
  CHECK(job.roster.waiting(job.members[1].id));
  job.roster.ready(job.members[0].id, {"address"});
  CHECK(job.roster.generation() == 2);
  CHECK(!job.roster.waiting(job.members[1].id));
}

}  // namespace sgang::test
