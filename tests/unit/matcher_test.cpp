#include "comm/core/matcher.h"

#include "support/support.h"

namespace sgang::test {
namespace {

using comm::Collective;
using comm::Matcher;

comm::NamedRequest named_request(std::string name, Collective collective = Collective::allreduce,
                                 std::vector<uint64_t> shape = {2}) {
  return {.key = {.name = std::move(name)},
          .collective = collective,
          .tensors = {{comm::DataType::float32, comm::Memory::host, "float32", std::move(shape)}}};
}

const comm::NamedRequest join_request{.key = {.name = "join"}, .collective = Collective::join};
const comm::NamedRequest shutdown_request{.collective = Collective::shutdown};

}  // namespace

TEST_CASE("operations are matched in the order in which they become ready") {
  Matcher matcher(2);
  matcher.add(0, named_request("a"), {});
  matcher.add(0, named_request("b", Collective::allgather, {1, 4}), {});
  CHECK(matcher.take(9).empty());
  matcher.add(1, named_request("b", Collective::allgather, {3, 4}), {});
  matcher.add(1, named_request("a"), {});
  CHECK_FALSE(matcher.waiting());
  const auto first = matcher.take(1);
  CHECK(first.at(0) == first.at(1));
  REQUIRE(first.at(0).size() == 1);
  CHECK(first.at(0)[0].key.name == "b");
  CHECK(first.at(0)[0].rows == std::vector<uint64_t>{1, 3});
  CHECK(matcher.take(9).at(1).at(0).key.name == "a");
}

TEST_CASE("a difference between requests is an error for every rank") {
  Matcher matcher(3);
  for (int rank = 0; rank < 3; ++rank)
    matcher.add(rank, named_request("a", Collective::allreduce, {rank == 2 ? 3U : 2U}), {});
  const auto matches = matcher.take(9);
  for (int rank = 0; rank < 3; ++rank) {
    CHECK(matches.at(rank).at(0).error ==
          "the ranks disagree on a: rank 0 has shape [2], and rank 2 has shape [3]");
  }
}

TEST_CASE("a rank stands in from its join until the last rank's") {
  Matcher matcher(2);
  matcher.add(0, named_request("before"), {});
  matcher.add(1, join_request, {});
  matcher.add(0, named_request("gathered", Collective::allgather), {});
  matcher.add(0, join_request, {});
  matcher.add(0, named_request("after"), {});
  const auto matches = matcher.take(9);
  REQUIRE(matches.at(1).size() == 2);
  CHECK(matches.at(1)[0].stand_in == named_request("before"));
  CHECK(matches.at(0).at(1).error.starts_with("gathered cannot run after the join of rank 1"));
  CHECK(matches.at(1)[1].last_to_join == 0);
  CHECK(matcher.waiting());
}

TEST_CASE("a shutdown fails only the operations of ranks that have not had it") {
  Matcher matcher(2);
  matcher.add(0, named_request("early"), {});
  matcher.add(1, shutdown_request, {});
  CHECK(matcher.take(9).at(0).at(0).error == "early cannot finish: rank 1 has shut down");
  matcher.add(0, shutdown_request, {});
  matcher.add(0, named_request("again"), {});
  CHECK(matcher.take(9).empty());
  matcher.add(1, named_request("again"), {});
  CHECK(matcher.take(9).at(0).at(0).error.empty());
}

TEST_CASE("a stall is reported once in each period, with the ranks that are missing") {
  Matcher matcher(4);
  const Clock::time_point start;
  comm::NamedRequest some = named_request("a");
  some.key.ranks = {0, 1, 3};
  matcher.add(1, some, start);
  CHECK(matcher.needs(3));
  CHECK_FALSE(matcher.needs(2));
  CHECK(matcher.stalls(start + 59s, 60s).empty());
  CHECK(matcher.stalls(start + 61s, 60s) ==
        std::vector<std::string>{"a has waited 61 s for ranks 0, 3"});
  CHECK(matcher.stalls(start + 99s, 60s).empty());
  CHECK(matcher.overdue(start + 99s, 60s).size() == 1);
}

TEST_CASE("a message about named operations arrives whole or is refused") {
  const comm::NegotiationMessage message{
      {named_request("a"), join_request},
      {{.key = {{2, 1}, "b"}, .stand_in = named_request("b"), .rows = {7}, .last_to_join = 2}},
      "why"};
  const std::string bytes = comm::encode(message);
  CHECK(comm::decode_negotiation(bytes) == message);
  for (size_t size = 0; size < bytes.size(); ++size)
    CHECK_THROWS_AS(comm::decode_negotiation(bytes.substr(0, size)), Error);
}

}  // namespace sgang::test
