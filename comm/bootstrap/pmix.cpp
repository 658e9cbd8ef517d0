#include "comm/bootstrap/pmix.h"

#include <pmix.h>

#include <cstdlib>
#include <cstring>
#include <memory>

#include "base/error.h"
#include "base/text.h"

namespace sgang::comm {
namespace {

constexpr const char* key = "sgang.member";

void check(pmix_status_t status, const char* call) {
  if (status != PMIX_SUCCESS) throw Error("{} failed: {}", call, PMIx_Error_string(status));
}

// The helpers that load and release values are macros in some releases of PMIx and functions in
// others. With none of them, one build runs on any libpmix.so.2.
struct Release {
  void operator()(pmix_value_t* value) const {
    if (value->type == PMIX_STRING) std::free(value->data.string);
    std::free(value);
  }
};

class Client {
 public:
  Client() { check(PMIx_Init(&self_, nullptr, 0), "PMIx_Init"); }
  Client(const Client&) = delete;
  Client& operator=(const Client&) = delete;
  ~Client() { PMIx_Finalize(nullptr, 0); }

  auto get(pmix_rank_t rank, const char* name, pmix_data_type_t type) const {
    pmix_proc_t owner = self_;
    owner.rank = rank;
    pmix_value_t* raw = nullptr;
    check(PMIx_Get(&owner, name, nullptr, 0, &raw), "PMIx_Get");
    std::unique_ptr<pmix_value_t, Release> value(raw);
    if (value->type != type) throw Error("PMIx holds a value of the wrong type for {}", name);
    return value;
  }

 private:
  pmix_proc_t self_{};
};

}  // namespace

std::optional<int> pmix_rank() { return to_number<int>(get_env("PMIX_RANK").value_or("")); }

std::vector<std::string> pmix_allgather(const std::string& value) {
  const Client client;
  const uint32_t size = client.get(PMIX_RANK_WILDCARD, PMIX_JOB_SIZE, PMIX_UINT32)->data.uint32;

  std::string text = value;
  pmix_value_t mine{};
  mine.type = PMIX_STRING;
  mine.data.string = text.data();
  check(PMIx_Put(PMIX_GLOBAL, key, &mine), "PMIx_Put");
  check(PMIx_Commit(), "PMIx_Commit");

  pmix_info_t info{};
  std::memcpy(info.key, PMIX_COLLECT_DATA, sizeof PMIX_COLLECT_DATA);
  info.value.type = PMIX_BOOL;
  info.value.data.flag = true;
  check(PMIx_Fence(nullptr, 0, &info, 1), "PMIx_Fence");

  std::vector<std::string> values;
  values.reserve(size);
  for (uint32_t rank = 0; rank < size; ++rank) {
    values.emplace_back(client.get(rank, key, PMIX_STRING)->data.string);
  }
  return values;
}

}  // namespace sgang::comm
