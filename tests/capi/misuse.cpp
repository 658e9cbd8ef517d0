// A rank that carries on after errors in ways that the C API must outlive. It takes the name of a
// case, and runs as two members, of which the second may die and is then replaced.

#include <csignal>
#include <map>
#include <string_view>
#include <vector>

#include "support.h"

namespace {

// Enough to travel by itself.
constexpr size_t large = 100'000;

sgang_group* group = nullptr;
sgang_run* run = nullptr;

sgang_sum* open_sum(uint32_t shards) {
  sgang_sum* sum = nullptr;
  require(sgang_sum_open(group, shards, -1, 1, nullptr, &sum) == SGANG_OK);
  return sum;
}

uint32_t begin(sgang_sum* sum) {
  uint32_t first = 0;
  uint32_t count = 0;
  require(sgang_sum_begin(sum, &first, &count) == SGANG_OK);
  return count;
}

sgang_status add(sgang_sum* sum, std::vector<float>& values) {
  const sgang_buffer buffer{values.data(), values.size(), SGANG_FLOAT32, 0};
  return sgang_sum_add(sum, &buffer);
}

sgang_status barrier() {
  uint64_t ticket = 0;
  const sgang_status status = sgang_start(group, SGANG_BARRIER, nullptr, 0, 0, nullptr, &ticket);
  return status == SGANG_OK ? sgang_wait(group, ticket) : status;
}

// Returns in the first member, once its generation is broken.
void lose_the_second() {
  barrier();
  if (own_member() == 2) std::raise(SIGKILL);
  require(barrier() == SGANG_BROKEN);
}

void require_working(sgang_sum* sum, float terms) {
  std::vector<float> values;
  for (uint32_t left = begin(sum); left > 0; --left) {
    values.assign(large, 1);
    require(add(sum, values) == SGANG_OK && sgang_sum_next(sum) == SGANG_OK);
  }
  require(sgang_sum_finish(sum) == SGANG_OK && values == std::vector<float>(large, terms));
}

void sum_of_an_earlier_generation(uint32_t shards) {
  sgang_sum* const unfilled = open_sum(shards);
  sgang_sum* const filled = open_sum(shards);
  if (own_member() < 3) {
    std::vector<float> values(10);
    begin(unfilled);
    begin(filled);
    require(add(filled, values) == SGANG_OK && sgang_sum_next(filled) == SGANG_OK);
    lose_the_second();
    require(sgang_step_begin(run) == SGANG_REGROUPED);
    std::vector<float> more(large);
    require(add(unfilled, more) == SGANG_BROKEN && sgang_sum_finish(filled) == SGANG_BROKEN);
  }
  for (sgang_sum* const sum : {unfilled, filled}) {
    require_working(sum, 2);
    sgang_sum_close(sum);
  }
}

void ticket_of_an_earlier_generation() {
  if (own_member() < 3) {
    float value = 0;
    const sgang_buffer buffer{&value, 1, SGANG_FLOAT32, 0};
    uint64_t never = 0;
    require(sgang_start(group, SGANG_RECEIVE, &buffer, 0, 1 - sgang_rank(group), nullptr, &never) ==
            SGANG_OK);
    lose_the_second();
    require(sgang_step_begin(run) == SGANG_REGROUPED);
    require(sgang_wait(group, never) == SGANG_BROKEN);
  }
  require(sgang_step_begin(run) == SGANG_OK && barrier() == SGANG_OK);
}

void ticket_never_given() {
  uint64_t ticket = 0;
  require(sgang_start(group, SGANG_BARRIER, nullptr, 0, 0, nullptr, &ticket) == SGANG_OK);
  for (const uint64_t wrong : {uint64_t{0}, ticket + 1, ~uint64_t{0}})
    require(sgang_wait(group, wrong) == SGANG_BAD_INPUT);
  require(sgang_wait(group, ticket) == SGANG_OK);
}

// The abandoned tensor may go as soon as the sum has begun again.
void sum_begun_again() {
  sgang_sum* const sum = open_sum(0);
  std::vector<float> small(10, 5);
  {
    std::vector<float> abandoned(30 * large);
    begin(sum);
    require(add(sum, small) == SGANG_OK && add(sum, abandoned) == SGANG_OK);
    begin(sum);
  }
  require_working(sum, 2);
  require(small == std::vector<float>(10, 5));
  sgang_sum_close(sum);
}

void term_refused() {
  sgang_sum* const sum = open_sum(4);
  std::vector<float> whole(10, 1);
  std::vector<float> half(5, 1);
  std::vector<float> rest(5, 1);
  require(begin(sum) == 2 && add(sum, whole) == SGANG_OK && sgang_sum_next(sum) == SGANG_OK);
  require(add(sum, half) == SGANG_OK && sgang_sum_next(sum) == SGANG_BAD_INPUT);
  require(sgang_sum_finish(sum) == SGANG_BAD_INPUT);
  require(add(sum, rest) == SGANG_OK && sgang_sum_next(sum) == SGANG_OK);
  require(sgang_sum_finish(sum) == SGANG_OK && rest == std::vector<float>(5, 4));
  sgang_sum_close(sum);
}

// In float32 the small part would be lost.
void float64_in_shards() {
  sgang_sum* const sum = open_sum(2);
  double value = 1 + 1e-12;
  const sgang_buffer buffer{&value, 1, SGANG_FLOAT64, 0};
  std::vector<float> beside(3, 1);
  require(begin(sum) == 1 && sgang_sum_add(sum, &buffer) == SGANG_OK);
  require(add(sum, beside) == SGANG_OK && sgang_sum_next(sum) == SGANG_OK);
  require(sgang_sum_finish(sum) == SGANG_OK && value == 2 * (1 + 1e-12) && beside[2] == 2);
  sgang_sum_close(sum);
}

}  // namespace

int main(int argc, char** argv) {
  require(argc == 2 && sgang_open(-1, &group) == SGANG_OK);
  const auto save = [](void*, sgang_state* state) -> int32_t {
    return sgang_state_put_note(state, "none", 4);
  };
  const auto load = [](void*, const sgang_state*) -> int32_t { return 0; };
  require(sgang_run_open(group, save, load, nullptr, &run) == SGANG_OK);
  require(sgang_run_join(run) == SGANG_OK);

  const std::map<std::string_view, void (*)()> cases{
      {"old-sum", [] { sum_of_an_earlier_generation(0); }},
      {"old-sum-of-shards", [] { sum_of_an_earlier_generation(2); }},
      {"old-ticket", ticket_of_an_earlier_generation},
      {"unknown-ticket", ticket_never_given},
      {"begun-again", sum_begun_again},
      {"term-refused", term_refused},
      {"float64", float64_in_shards}};
  const auto found = cases.find(argv[1]);
  require(found != cases.end());
  found->second();

  sgang_status status = SGANG_REGROUPED;
  while (status == SGANG_REGROUPED) status = sgang_run_finish(run);
  require(status == SGANG_OK);
  sgang_run_close(run);
  sgang_close(group);
}
