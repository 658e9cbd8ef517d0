// Stands in for libnvidia-ml.so.1: GPU n is 40 + n percent busy, and has n + 1 of its 80 GiB in
// use.

#include <array>
#include <cstdio>
#include <cstdlib>

namespace {

struct Utilization {
  unsigned gpu, memory;
};
struct Memory {
  unsigned long long total, free, used;
};
std::array<unsigned, 4> devices{0, 1, 2, 3};

}  // namespace

extern "C" {

int nvmlInit_v2() { return 0; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, unsigned** device) {
  if (index >= devices.size()) return 2;
  *device = &devices[index];
  return 0;
}

int nvmlDeviceGetUUID(const unsigned* device, char* uuid, unsigned length) {
  std::snprintf(uuid, length, "GPU-%s-%u", std::getenv("SLURMD_NODENAME"), *device);
  return 0;
}

int nvmlDeviceGetName(const unsigned* /*device*/, char* name, unsigned length) {
  std::snprintf(name, length, "Stand-in");
  return 0;
}

int nvmlDeviceGetUtilizationRates(const unsigned* device, Utilization* utilization) {
  *utilization = {40 + *device, 7};
  return 0;
}

int nvmlDeviceGetMemoryInfo(const unsigned* device, Memory* memory) {
  *memory = {80ULL << 30, (79ULL - *device) << 30, (*device + 1ULL) << 30};
  return 0;
}
}
