#pragma once

#include <mutex>

#include "base/json.h"
#include "launcher/report/listing.h"
#include "launcher/slurm/nodes.h"

namespace sgang::web {

// What the page asks for. It changes no job, and every answer has a bounded size. However many
// pages are open, Slurm is asked about jobs, and about nodes, once in each `poll` at most.
class Api {
 public:
  // With `only`, every other job is hidden.
  Api(std::string only, Duration poll) : only_(std::move(only)), poll_(poll), observer_(poll) {}

  // These may be called from any thread, and throw InputError for a job that is not there.
  Json jobs(const std::string& search);
  Json job(const std::string& name);
  Json logs(const std::string& name, const std::string& source, const std::string& search,
            size_t lines) const;
  Json nodes();

 private:
  store::Record find(const std::string& name) const;

  std::string only_;
  Duration poll_;

  std::mutex mutex_;  // guards all below
  queue::Observer observer_;
  std::optional<Clock::time_point> nodes_asked_;
  std::vector<slurm::Node> nodes_;
  std::string nodes_error_;
};

}  // namespace sgang::web
