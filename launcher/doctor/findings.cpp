#include "launcher/doctor/findings.h"

#include <fmt/core.h>

#include <algorithm>
#include <functional>
#include <map>

#include "base/text.h"

namespace sgang::doctor {
namespace {

using Level = Finding::Level;

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values.empty() ? 0 : values[values.size() / 2];
}

class Examination {
 public:
  explicit Examination(const Cluster& cluster) : cluster_(cluster) {}

  std::vector<Finding> run() {
    check("pmix", &Examination::pmix, "srun offers it");
    check("plugin", &Examination::plugin, "loaded by srun and on every node");
    check("directory", &Examination::directory,
          "every node reads and writes " + cluster_.directory);
    check("ports", &Examination::ports,
          has_ports() ? "every node has as many, as fast"
                      : "no InfiniBand or RoCE is active, so traffic takes TCP");
    check("memlock", &Examination::memlock,
          has_ports() ? "high enough for RDMA" : "it does not matter without RDMA");
    check("driver", &Examination::driver,
          nodes_where([](const Report& r) { return r.gpus > 0; }).empty()
              ? "no GPUs"
              : "the same wherever there are GPUs");
    check("links", &Examination::links, "");
    return findings_;
  }

 private:
  void check(const char* name, void (Examination::*look)(), const std::string& if_sound) {
    name_ = name;
    const size_t before = findings_.size();
    (this->*look)();
    if (findings_.size() == before) add(Level::ok, if_sound);
  }

  void add(Level level, std::string text, std::string fix = "") {
    findings_.push_back({name_, level, std::move(text), std::move(fix)});
  }

  std::string nodes_where(const std::function<bool(const Report&)>& test) const {
    std::vector<std::string> names;
    for (const Report& report : cluster_.nodes) {
      if (test(report)) names.push_back(report.node);
    }
    return join(names, ",");
  }

  bool has_ports() const {
    return !nodes_where([](const Report& r) { return !r.ports_in_use.empty(); }).empty();
  }

  void pmix() {
    if (cluster_.pmix) return;
    add(Level::note,
        "srun does not offer it, or cannot load it; only Open MPI programs and the test of the "
        "links need it",
        "have Slurm built with --with-pmix, and that libpmix installed");
  }

  void plugin() {
    const std::string fix =
        "have an admin run share/sgang/spank-plugin/build.sh, and add the line that it prints";
    if (!cluster_.plugin)
      return add(Level::note, "not loaded; only srun's --sgang-* options need it", fix);
    const std::string without = nodes_where([](const Report& r) { return !r.plugin; });
    if (!without.empty())
      add(Level::problem, "srun has it, and " + without + " not", "there, " + fix);
  }

  void directory() {
    std::map<std::string, std::vector<std::string>> by_error;
    for (const Report& report : cluster_.nodes)
      by_error[report.directory_error].push_back(report.node);
    by_error.erase("");
    for (const auto& [error, nodes] : by_error) {
      add(Level::problem, fmt::format("{} on {}: {}", cluster_.directory, join(nodes, ","), error),
          "set SGANG_HOME and checkpoint.dir to a file system that every node mounts");
    }
  }

  void ports() {
    size_t most = 0;
    double fastest = 0;
    for (const Report& report : cluster_.nodes) {
      most = std::max(most, report.ports_in_use.size());
      fastest = std::max(fastest, report.port_gbps);
    }
    for (const Report& report : cluster_.nodes) {
      const std::string down =
          report.ports_down.empty() ? "" : "; down: " + join(report.ports_down, ", ");
      const std::string amiss =
          report.ports_amiss.empty() ? "" : "; unused: " + join(report.ports_amiss, ", ");
      const std::string fix =
          "check its cables and the subnet manager with ibstat; until then, exclude it";
      if (report.ports_in_use.size() < most || report.port_gbps < fastest) {
        add(Level::problem,
            fmt::format("{} has {} at {:g} Gb/s, where others have {} at {:g}{}", report.node,
                        counted(report.ports_in_use.size(), "port"), report.port_gbps, most,
                        fastest, down + amiss),
            fix);
      } else if (!report.ports_amiss.empty()) {
        add(Level::note,
            fmt::format("{} does not use {}", report.node, join(report.ports_amiss, ", ")),
            "if they are meant for training: INIT needs a subnet manager, and a low rate another "
            "cable");
      } else if (most == 0 && !down.empty()) {
        add(Level::note, fmt::format("{} has no active port{}", report.node, down), fix);
      }
    }
  }

  void memlock() {
    const std::string low = nodes_where([](const Report& r) {
      return !r.ports_in_use.empty() && r.memlock_kib && *r.memlock_kib < (uint64_t{1} << 20);
    });
    if (low.empty()) return;
    add(Level::problem, "below 1 GiB on " + low + ", so RDMA will fail to register memory",
        "set LimitMEMLOCK=infinity in slurmd's unit, and PropagateResourceLimitsExcept=MEMLOCK");
  }

  void driver() {
    std::map<std::string, std::vector<std::string>> by_version;
    for (const Report& report : cluster_.nodes) {
      if (report.gpus > 0) by_version[report.driver].push_back(report.node);
    }
    if (const auto none = by_version.extract("")) {
      add(Level::problem, "GPUs and no driver on " + join(none.mapped(), ","),
          "install and load NVIDIA's driver there");
    }
    std::vector<std::string> versions;
    for (const auto& [version, nodes] : by_version)
      versions.push_back(version + " on " + join(nodes, ","));
    if (versions.size() > 1)
      add(Level::note, "they differ: " + join(versions, "; "), "install one version everywhere");
  }

  void links() {
    // A node is slow if even its best link is, in either direction. Its peers have better ones.
    std::map<std::string, std::pair<double, double>> best;
    std::vector<double> rates;
    std::vector<double> delays;
    std::string transport;
    for (const Report& report : cluster_.nodes) {
      if (!report.link_error.empty()) {
        add(Level::problem, report.node + ": " + report.link_error,
            "check the firewall, and any UCX_* variables");
      }
      for (const Link& link : report.links) {
        best[report.node].first = std::max(best[report.node].first, link.gbps);
        best[link.to].second = std::max(best[link.to].second, link.gbps);
        rates.push_back(link.gbps);
        delays.push_back(link.microseconds);
        if (transport != "tcp") transport = link.transport;
      }
    }
    if (rates.empty())
      return add(Level::note, "not measured", "run this on two nodes or more, with PMIx");
    // After an error, some links were never measured.
    std::erase_if(
        best, [](const auto& node) { return node.second.first == 0 || node.second.second == 0; });
    std::vector<double> bests;
    for (const auto& [node, both] : best) bests.push_back(std::min(both.first, both.second));
    const double usual = median(bests);
    add(Level::ok, fmt::format("{:.1f} Gb/s and {:.1f} us over {}, the median of {}", median(rates),
                               median(delays), transport, counted(rates.size(), "link")));
    for (const auto& [node, both] : best) {
      if (const double rate = std::min(both.first, both.second); rate < 0.4 * usual) {
        add(Level::problem,
            fmt::format("{} is slow: {:.2f} Gb/s at best, where others reach {:.1f}", node, rate,
                        usual),
            fmt::format(
                "leave it out with slurm: {{exclude: {}}}, and have its cable and port checked",
                node));
      }
    }
    // With two nodes, either may be at fault.
    if (const auto [least, most] = std::ranges::minmax(rates);
        cluster_.nodes.size() == 2 && least < 0.2 * most) {
      add(Level::problem,
          fmt::format("one direction carries {:.2f} Gb/s, and the other {:.1f}", least, most),
          "run this with a third node, to tell which is slow");
    }
    if (transport == "tcp" && has_ports()) {
      add(Level::problem, "UCX takes TCP although there are active ports",
          "install rdma-core and a UCX that is built with verbs; `ucx_info -d` should list the "
          "ports");
    }
  }

  const Cluster& cluster_;
  std::vector<Finding> findings_;
  std::string name_;
};

}  // namespace

std::vector<Finding> examine(const Cluster& cluster) { return Examination(cluster).run(); }

}  // namespace sgang::doctor
