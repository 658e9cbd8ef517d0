#include "launcher/command/sbatch_options.h"

#include <fmt/core.h>

#include "base/text.h"
#include "launcher/job/word_list.h"

namespace sgang::spec {
namespace {

// sbatch's long options from 22.05 to 26.05, by whether they take a value.
constexpr std::string_view valued_options =
    "account acctg-freq array batch bb bbf begin cluster-constraint comment constraint container "
    "container-id core-spec cores-per-socket cpu-freq cpus-per-task deadline delay-boot "
    "dependency distribution error exclude export export-file extra extra-node-info gpu-bind "
    "gpu-freq gres gres-flags hint input job-name kill-on-invalid-dep licenses mail-type "
    "mail-user mcs-label mem mem-bind mem-per-cpu mem-per-gpu mem-update mincpus network "
    "nodefile nodelist nodes ntasks ntasks-per-core ntasks-per-node ntasks-per-socket output "
    "partition power prefer priority profile qos reservation resources runtime segment "
    "sockets-per-node switches thread-spec threads-per-core time time-min tmp tres-bind "
    "wait-all-nodes wckey";
constexpr std::string_view flag_options =
    "consolidate-segments contiguous get-user-env hold no-requeue overcommit oversubscribe "
    "reboot spread-job spread-segments stepmgr use-min-nodes";
constexpr std::string_view optional_value_options =
    "exclusive nice oom-kill-step propagate requeue resv-ports";

}  // namespace

std::vector<std::string> sbatch_option_names() {
  return split(fmt::format("{} {} {}", valued_options, flag_options, optional_value_options), ' ');
}

bool is_sbatch_option(std::string_view name) {
  return takes_value(name) || takes_no_value(name) || is_one_of(optional_value_options, name);
}

bool takes_value(std::string_view name) { return is_one_of(valued_options, name); }
bool takes_no_value(std::string_view name) { return is_one_of(flag_options, name); }

}  // namespace sgang::spec
