#include "launcher/doctor/report.h"

#include "base/json.h"

namespace sgang::doctor {

SGANG_JSON_FIELDS(Link, to, transport, gbps, microseconds)
SGANG_JSON_FIELDS(Report, node, plugin, memlock_kib, ports_in_use, ports_down, ports_amiss,
                  port_gbps, gpus, driver, directory_error, link_error, links)

std::string encode(const Report& report) { return dump_json(report); }

std::optional<Report> decode(std::string_view line) {
  try {
    return line.starts_with("{\"node\"") ? std::optional(parse_json(line).get<Report>())
                                         : std::nullopt;
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

}  // namespace sgang::doctor
