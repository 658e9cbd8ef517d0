#include "launcher/jobfile/checks/sizes.h"

#include <algorithm>

#include "launcher/command/shell_script.h"
#include "launcher/command/shell_words.h"
#include "launcher/jobfile/job_file.h"

namespace sgang::spec {
namespace {

// All of them together may take a quarter of the stack's limit, which is 8 MiB by default.
constexpr size_t largest_environment = size_t{1} << 20;

class SizeCheck {
 public:
  explicit SizeCheck(const JobFile& file) : file_(file) {}

  void job() {
    const JobSpec& job = file_.job;
    require(job.node_setup.size() + std::string_view("SGANG_NODE_SETUP=").size(), "node_setup");
    for (const auto& [name, value] : job.srun) {
      require(name.size() + value.value_or("").size() + 3, "srun");
    }
    if (job.train) {
      size_t options = 0;
      for (const auto& [name, value] : job.train->options)
        options += name.size() + value.size() + 8;
      // They travel to the engine in one variable, with its other settings.
      require(options + size_t{8 << 10}, "train.options");
    }
    keys(job, "", job_sizes_);
    const size_t jobs_total = total_;
    const size_t jobs_entry = entry_;
    for (const Role& role : job.roles) {
      total_ = jobs_total;
      entry_ = jobs_entry;
      keys(role, "roles." + role.name + ".", role_sizes_);
      role_sizes_.clear();
      if (!job.volumes.empty() || !role.volumes.empty() || !job.image_of(role).empty()) {
        if (entry_ > longest_argument) {
          file_.where("volumes").refuse(
              "the volumes' paths and the variables' names are over the limit of 128 KiB; mount a "
              "directory in place of its files");
        }
      }
    }
    // They all reach the rank together, in its environment.
    for (const SetupProgram& program : job.setup_programs) {
      const std::string prefix = "node_setup." + program.keys.name + ".";
      keys(program.keys, prefix, role_sizes_);
      role_sizes_.clear();
      require(program.keys.command.script.size() + size_t{8 << 10}, prefix + "command");
      add(program.keys.command.script.size(), prefix + "command");
    }
  }

 private:
  using Sizes = std::map<std::string, size_t, std::less<>>;

  // The job's, or a role's.
  template <typename Keys>
  void keys(const Keys& own, const std::string& prefix, Sizes& sizes) {
    for (const auto& [name, secret] : own.secrets) {
      std::error_code error;
      const auto size = secret.file.empty() ? 0 : fs::file_size(secret.file, error);
      variable(name, error ? 0 : size, prefix + "secrets.", sizes);
    }
    for (const auto& [name, value] : own.env) {
      variable(name, expanded_size(value.value_or("")), prefix + "env.", sizes);
    }
    const std::vector<std::string>& command = own.command.arguments;
    std::vector<std::string> words = command;
    words.insert(words.end(), own.args.begin(), own.args.end());
    const auto call = find_shell_call(words);
    for (size_t i = 0; i < words.size(); ++i) {
      const std::string key = prefix + (i < command.size() ? "command" : "args");
      const size_t size = expanded_size(words[i]);
      if (!call || i != call->script) require(size, key);
      add(size, key);
    }
    for (const std::string& word : own.image.args) require(expanded_size(word), prefix + "image");
    // A rank is told of these in one variable. A volume of files lies in the node's scratch space.
    for (const Volume& volume : own.volumes) {
      entry_ += volume.mount.size() + std::max<size_t>(volume.path.size(), 128) +
                volume.sub_path.size() + 48;
    }
  }

  void variable(const std::string& name, size_t size, const std::string& section, Sizes& sizes) {
    require(name.size() + 1 + size, section + name);
    add(name.size() + size, section + name);
    sizes[name] = size;
    entry_ += 2 * (name.size() + 3);
  }

  // As far as the job itself gives the values.
  size_t expanded_size(const std::string& text) const {
    size_t size = text.size();
    for (const std::string& name : variables_in(text)) {
      const Sizes& sizes = role_sizes_.contains(name) ? role_sizes_ : job_sizes_;
      if (const auto known = sizes.find(name); known != sizes.end()) size += known->second;
    }
    return size;
  }

  void require(size_t size, const std::string& key) const {
    if (size <= longest_argument) return;
    file_.where(key).refuse(
        "{} comes to {} KiB, and Linux passes a program at most 128 KiB in one piece; put it in a "
        "file",
        key, (size + 1023) >> 10);
  }

  void add(size_t size, const std::string& key) {
    if (total_ += size; total_ <= largest_environment) return;
    file_.where(key).refuse("the variables and arguments are over the limit of 1 MiB");
  }

  const JobFile& file_;
  Sizes job_sizes_;
  Sizes role_sizes_;
  size_t total_ = 0;
  size_t entry_ = 0;
};

}  // namespace

void require_startable_sizes(const JobFile& file) { SizeCheck(file).job(); }

}  // namespace sgang::spec
