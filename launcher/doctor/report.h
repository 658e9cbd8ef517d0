#pragma once

// What sgang-probe finds on one node.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace sgang::doctor {

// From this node to another.
struct Link {
  std::string to;
  std::string transport;
  double gbps = 0;
  double microseconds = 0;
};

struct Report {
  std::string node;
  bool plugin = false;                  // it set this task up
  std::optional<uint64_t> memlock_kib;  // the hard limit, if there is one
  std::vector<std::string> ports_in_use;
  std::vector<std::string> ports_down;
  std::vector<std::string> ports_amiss;  // cabled, but not ready or slower than their kind
  double port_gbps = 0;
  int gpus = 0;        // on the bus
  std::string driver;  // NVIDIA's version, if it is loaded
  std::string directory_error;
  std::string link_error;
  std::vector<Link> links;
};

// One line.
std::string encode(const Report& report);
// Nothing for a line that is not a report.
std::optional<Report> decode(std::string_view line);

}  // namespace sgang::doctor
