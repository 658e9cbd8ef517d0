#include "launcher/import/kubernetes/resources.h"

#include <cmath>
#include <map>

#include "base/text.h"

namespace sgang::import {
namespace {

constexpr double mebibyte = 1 << 20;

// 2000m is not quite 2 in binary.
double whole_above(double value) { return std::ceil(value * (1 - 1e-12)); }

}  // namespace

std::optional<double> parse_quantity(std::string_view text) {
  static const std::map<std::string_view, double> suffixes{
      {"", 1},        {"n", 1e-9},    {"u", 1e-6},    {"m", 1e-3},   {"k", 1e3},     {"M", 1e6},
      {"G", 1e9},     {"T", 1e12},    {"P", 1e15},    {"E", 1e18},   {"Ki", 0x1p10}, {"Mi", 0x1p20},
      {"Gi", 0x1p30}, {"Ti", 0x1p40}, {"Pi", 0x1p50}, {"Ei", 0x1p60}};
  text = trim(text);
  const size_t end = text.find_last_of("0123456789.") + 1;
  const auto suffix = suffixes.find(text.substr(end));
  const auto number = spec::parse_real(text.substr(0, end));
  if (suffix == suffixes.end() || !number || *number < 0) return std::nullopt;
  return *number * suffix->second;
}

double quantity_in(const Field& field) {
  const auto value = parse_quantity(field.text());
  // Kubernetes has decimals such as cpu: 1.500 and 1.234Gi, but nobody means a fraction of an m or
  // M.
  if (value && spec::may_mark_thousands(field.text()) &&
      field.text().find_first_of("mkKM") != std::string::npos) {
    field.expected("a quantity that has one meaning");
  }
  if (!value) field.expected("a quantity as Kubernetes writes it, such as 2, 500m, 4G or 4Gi");
  return *value;
}

void Resources::read(const std::string& name, const Field& amount, Warnings& warnings) {
  const Location& where = amount.node().key_location;
  const std::string_view slice = "nvidia.com/mig-";
  if (amount.node().text.empty() && amount.node().children.empty()) {
    warnings.add(where, fmt::format("{} has no value, which Kubernetes reads as 0", name));
  } else if (name == "cpu") {
    const double value = whole_above(quantity_in(amount));
    if (value > 4096) amount.expected("at most 4096 CPUs");
    cpus = static_cast<int>(value);
  } else if (name == "memory") {
    const double value = quantity_in(amount) / mebibyte;
    if ((value > 0 && value < 1) || value > 0x1p30) {
      amount.expected("from 1Mi to 1Pi; a bare number is bytes, and m is thousandths of one");
    }
    mebibytes = static_cast<uint64_t>(whole_above(value));
  } else if (name.ends_with("/gpu") || name.ends_with("/nvidia-gpu") || name.starts_with(slice)) {
    gpus = {amount.count(0, 64), name.starts_with(slice) ? name.substr(slice.size()) : ""};
  } else if (name == "ephemeral-storage" || name.starts_with("hugepages-") ||
             name.find("rdma") != std::string::npos || name.ends_with("/efa")) {
    warnings.add(where, name + " is ignored: a job uses what its nodes have");
  } else if (name.find('/') == std::string::npos) {
    where.refuse("there is no resource {}; {}", quote(name),
                 suggest(name, {"cpu", "memory", "nvidia.com/gpu"}));
  } else if (quantity_in(amount) > 0) {
    where.refuse("Slurm has no resource {}; leave it out, and ask with --set slurm.gres=...",
                 quote(name));
  }
}

Resources read_resources(Object resources) {
  Resources result;
  const std::vector<Field> requests = resources.entries("requests");
  for (const Field& entry : requests) result.read(entry.node().key, entry, resources.warnings());
  for (const Field& entry : resources.entries("limits")) {
    const Resources before = result;
    result.read(entry.node().key, entry, resources.warnings());
    for (const Field& request : requests) {
      if (request.node().key != entry.node().key || result == before) continue;
      resources.warnings().add(
          request.node().key_location,
          fmt::format("this request for {} is ignored: Slurm is asked for the limit, {}",
                      entry.node().key, entry.node().text));
    }
  }
  resources.finish({refused("claims", "ask for devices under limits")});
  return result;
}

}  // namespace sgang::import
