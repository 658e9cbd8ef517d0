// Drives the supervisor's core through seeded schedules of faults. See docs/architecture.md.

#include <map>

#include "base/text.h"
#include "world.h"

namespace sgang::simulation {
namespace {

constexpr int most_failures = 10;

int simulate(const char* program, uint64_t first, uint64_t count, bool traced) {
  std::map<store::State, uint64_t> outcomes;
  uint64_t faults = 0;
  uint64_t events = 0;
  int failures = 0;
  uint64_t seed = first;
  for (; seed < first + count && failures < most_failures; ++seed) {
    World world(seed, traced);
    try {
      ++outcomes[world.run()];
    } catch (const std::exception& error) {
      ++failures;
      fmt::print("seed {}, at {} ms: {}\n  replay it with: {} --trace {}\n", seed,
                 world.clock.now(), error.what(), program, seed);
    }
    faults += world.faults_inflicted;
    events += world.clock.steps();
  }
  fmt::print("{} from seed {}, with {} and {}: {}", counted(seed - first, "schedule"), first,
             counted(faults, "fault"), counted(events, "event"),
             counted(failures, "broken promise"));
  for (const auto& [state, number] : outcomes) fmt::print(", {} {}", number, name_of(state));
  fmt::print("\n");
  return failures > 0 ? 1 : 0;
}

}  // namespace
}  // namespace sgang::simulation

int main(int argc, char** argv) {
  using sgang::to_number;
  const bool traced = argc == 3 && std::string_view(argv[1]) == "--trace";
  const auto first = argc == 3 ? to_number<uint64_t>(argv[traced ? 2 : 1]) : std::nullopt;
  const auto count = traced || !first ? std::optional<uint64_t>(1) : to_number<uint64_t>(argv[2]);
  if (first && count) return sgang::simulation::simulate(argv[0], *first, *count, traced);
  fmt::print(stderr, "usage: {0} FIRST_SEED COUNT\n       {0} --trace SEED\n", argv[0]);
  return 2;
}
