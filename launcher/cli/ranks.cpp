#include "launcher/cli/ranks.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "launcher/plan/task.h"

namespace sgang::cli {

const spec::Role& role_named(const spec::JobSpec& job, const std::string& role) {
  std::vector<std::string> names;
  for (const spec::Role& each : job.roles) {
    if (each.name == lower(role) || each.name == role) return each;
    names.push_back(each.name);
  }
  throw InputError("{} has no role {}; {}", job.name, quote(role), suggest(role, names));
}

std::string rank_named(const spec::JobSpec& job, const std::string& role, const std::string& rank,
                       std::vector<std::string> others) {
  const spec::Role* const only = role.empty() ? nullptr : &role_named(job, role);
  std::vector<std::string> names;
  for (int i = 0; i < job.ranks(); ++i) {
    const plan::Replica replica = plan::replica_at(job, i);
    if (only == nullptr || replica.role == only) names.push_back(replica.name());
  }
  if (const auto number = to_number<size_t>(rank); number && *number < names.size()) {
    return names[*number];
  }
  if (std::ranges::count(names, rank) + std::ranges::count(others, rank) > 0) return rank;
  if (std::ranges::count(job.roles, lower(rank), &spec::Role::name) > 0) {
    throw InputError("{0} is a role of {1}; name a rank such as {0}-0, or give logs --role {0}",
                     lower(rank), job.name);
  }
  others.insert(others.begin(),
                names.size() == 1 ? names.front() : names.front() + " to " + names.back());
  throw InputError("{} has no rank {}; it has {}", job.name, quote(rank), join(others, ", "));
}

}  // namespace sgang::cli
