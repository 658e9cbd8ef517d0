#include "engine/network/named.h"

#include "base/text.h"
#include "comm/core/named.h"
#include "comm/ucx/control.h"

namespace sgang::engine {
namespace {

std::optional<Duration> seconds_in(const char* variable) {
  const auto text = get_env(variable);
  if (!text || text->empty()) return std::nullopt;
  const auto seconds =
      to_number<uint32_t>(text->substr(0, text->size() - (text->ends_with('s') ? 1 : 0)));
  if (!seconds) throw InputError("{} must be whole seconds, not {}", variable, quote(*text));
  return std::chrono::seconds(*seconds);
}

comm::StallOptions stall_options() {
  comm::StallOptions options;
  if (get_env("HOROVOD_STALL_CHECK_DISABLE") == "1") return {.warning = {}};
  for (const char* name : {"HOROVOD_STALL_CHECK_TIME_SECONDS", "SGANG_STALL_WARNING"})
    options.warning = seconds_in(name).value_or(options.warning);
  options.limit = seconds_in("HOROVOD_STALL_SHUTDOWN_TIME_SECONDS").value_or(options.limit);
  return options;
}

}  // namespace

std::unique_ptr<comm::Backend> with_names(std::unique_ptr<comm::Backend> backend,
                                          cuda::Device* gpu) {
  const comm::NamedOptions options{comm::ucx_control_channels(), gpu, stall_options()};
  return comm::wrap_backend(std::move(backend), [options](auto inner) {
    return std::make_unique<comm::NamedCommunicator>(std::move(inner), options);
  });
}

}  // namespace sgang::engine
