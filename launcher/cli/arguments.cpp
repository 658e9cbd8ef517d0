// The command line of `sgang`. CLI11 is slow to compile, so no other file includes it.

#include <CLI/CLI.hpp>
#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "launcher/cli/commands.h"
#include "launcher/cli/site_files.h"
#include "launcher/plan/inheritance.h"
#include "launcher/rank/agent.h"
#include "launcher/rank/setup_programs.h"
#include "launcher/rank/tensorboard.h"
#include "launcher/supervisor/supervisor.h"

namespace sgang::cli {
namespace {

class Parser {
 public:
  explicit Parser(std::vector<std::string> after_dashes) : after_dashes_(std::move(after_dashes)) {
    app_.set_version_flag("--version", "sgang " SGANG_VERSION);
    app_.require_subcommand(1);
    app_.footer("Try it without a cluster:\n  sgang sandbox -- sgang submit --wait job.yaml");
    add_job_commands();
    add_viewing_commands();
    add_control_commands();
    add_checkpoint_commands();
    add_zoo_commands();
    add_data_commands();
    add_cluster_commands();
    add_sandbox_command();
    add_internal_commands();
  }

  int run(std::vector<std::string> arguments) {
    std::vector<std::string> names;
    for (const CLI::App* command : std::as_const(app_).get_subcommands({})) {
      if (!command->get_group().empty()) names.push_back(command->get_name());
    }
    if (arguments.empty()) arguments.emplace_back("--help");
    if (const std::string& first = arguments[0]; !first.starts_with('-') && !known(first)) {
      throw InputError("sgang has no command {}; {}", quote(first), suggest(first, names));
    }
    try {
      std::ranges::reverse(arguments);
      app_.parse(arguments);
    } catch (const CLI::ExtrasError&) {
      // CLI11's own message has the words backwards.
      const std::string words = join(app_.remaining(true), " ");
      if (app_.got_subcommand("sandbox"))
        throw InputError("not expected: {}; a command for the sandbox goes after --", words);
      throw InputError("not expected: {}; see --help", words);
    } catch (const CLI::ParseError& error) {
      return app_.exit(error) == 0 ? 0 : exit_bad_input;
    }
    return action_();
  }

 private:
  bool known(const std::string& name) const {
    return !app_.get_subcommands([&](const CLI::App* c) { return c->get_name() == name; }).empty();
  }

  CLI::App& add(CLI::App& parent, const char* name, const char* help, std::function<int()> action) {
    CLI::App& command = *parent.add_subcommand(name, help);
    command.footer("");
    command.callback([this, action = std::move(action)] { action_ = action; });
    return command;
  }

  CLI::Option* with_job(CLI::App& command, bool starts) {
    command.add_option("--set", job_.overrides, "Override a key, as in train.epochs=5")
        ->type_name("KEY=VALUE")
        ->allow_extra_args(false);
    if (starts) {
      auto* const resume = command.add_flag(
          "--resume", job_.resume, "Continue from the checkpoint although the job changed");
      command.add_flag("--fresh", job_.fresh, "Move old checkpoints aside and start again")
          ->excludes(resume);
    }
    command.add_flag("-f")->description("May stand before a file, as for kubectl");
    return command.add_option("FILE", job_.files, "Job file or Kubeflow manifest, in YAML or JSON")
        ->required();
  }

  CLI::App& with_name(CLI::App& command) {
    command.add_option("NAME", name_, "The job's name")->required();
    return command;
  }

  void add_job_commands() {
    with_job(
        add(app_, "validate", "Check job files; needs no Slurm", [this] { return validate(job_); }),
        false);

    auto& rendering = add(app_, "render", "Print the batch script; needs no Slurm",
                          [this] { return render(job_, json_); });
    rendering.add_flag("--json", json_, "Also give the job, with its defaults filled in");
    with_job(rendering, true);

    with_job(add(app_, "convert", "Print a batch script, a manifest or Arena's flags as a job file",
                 [this] { return convert(job_); }),
             false);

    auto& submitting = add(app_, "submit", "Queue jobs", [this] { return submit(job_, flag_); });
    submitting.footer("For Arena's flags in place of a file, see `sgang submit tfjob --help`.");
    submitting.add_flag("--wait", flag_, "Show the log, and exit with the job's status");
    with_job(submitting, true);

    // Only for the list of commands: main() hands these their words unread.
    app_.add_subcommand("train", "Submit a job from ElasticDL's flags");
    app_.add_subcommand("run", "Run a command as srun would, or a job file, in the foreground");
    with_job(add(app_, "engine", "Be one rank of a train job: alone, or under srun or mpirun",
                 [this] { return engine(job_); }),
             true)
        ->expected(1)
        ->required(false);
    add(app_, "keys", "List the keys of a job file", [this] {
      return keys(flag_);
    }).add_flag("--schema", flag_, "As a JSON Schema, for editors");
    auto& writing = add(app_, "new", "Write out a job to start from, or list the templates",
                        [this] { return new_job(name_, text_.empty() ? "." : text_); });
    writing.add_option("TEMPLATE", name_, "Such as pytorch");
    writing.add_option("DIR", text_, "Where to write it; by default, here");
  }

  CLI::App& with_json(CLI::App& command, const char* examples) {
    command.add_flag("--json", json_, "For programs");
    return *command.footer(std::string("Examples:\n") + examples);
  }

  void add_viewing_commands() {
    with_json(add(app_, "list", "List your jobs", [this] { return list(words_, json_); }),
              "  sgang list\n  sgang list --state running,pending")
        .add_option("--state", words_, "Only jobs in these states")
        ->delimiter(',');
    with_name(with_json(add(app_, "get", "Show a job's state, progress, ranks and events",
                            [this] { return get(name_, json_); }),
                        "  sgang get fashion\n  sgang get fashion --json | jq .metrics.loss"));

    auto& printing = with_name(with_json(
        add(app_, "logs", "Print what a job's ranks have printed",
            [this] { return logs(name_, logs_, json_); }),
        "  sgang logs fashion -f -t 20\n  sgang logs fashion --rank worker-1 --since 10m"));
    printing.add_flag("-f,--follow", logs_.follow, "Go on until the job ends");
    printing.add_option("-t,--tail", logs_.tail, "Only the last N lines")->type_name("N");
    printing.add_option("--since,--since-time", logs_.since,
                        "Only from a time in UTC, or from so long ago, as in 10m");
    printing.add_flag("--timestamps", logs_.timestamps, "Begin each line with its time");
    printing.add_option("--role", logs_.role, "Only this role's ranks");
    printing.add_option("-i,--rank,--instance", logs_.rank,
                        "Only this one: worker-1, a number, sgang, slurm or setup");
    printing.add_option("--grep", logs_.search, "Only lines with this text, in any case");

    CLI::App& top = *app_.add_subcommand("top", "Show who holds the GPUs, and their use");
    top.require_subcommand(1)->footer("Examples:\n  sgang top job\n  sgang top node");
    with_json(add(top, "job", "For each of your jobs that has not ended",
                  [this] { return top_job(name_, json_); }),
              "  sgang top job\n  sgang top job fashion")
        .add_option("NAME", name_, "Only this job, with each of its GPUs");
    with_json(
        add(top, "node", "For each node of the cluster", [this] { return top_node(name_, json_); }),
        "  sgang top node\n  sgang top node n1")
        .add_option("NODE", name_, "Only this node, with each of your GPUs on it");

    const auto serve = [this](const char* name, const char* help,
                              const char* examples) -> CLI::App& {
      auto& command = with_json(
          add(app_, name, help, [this] { return dashboard(name_, dashboard_, json_); }), examples);
      command.add_option("--port", dashboard_.port, "On loopback; by default, any that is free")
          ->check(CLI::Range(1, 65535));
      command.add_option("--idle", dashboard_.idle, "End after so long unused")
          ->capture_default_str();
      return command;
    };
    serve("dashboard", "Show your jobs and the nodes in a browser",
          "  sgang dashboard\n  sgang dashboard --port 8080 --idle 2h");
    with_name(serve("logviewer", "Show one job in a browser", "  sgang logviewer fashion"));
  }

  void add_control_commands() {
    auto& attaching = with_name(with_json(
        add(app_, "attach", "Open a shell, or run -- COMMAND, beside a running rank",
            [this] {
              words_.insert(words_.end(), after_dashes_.begin(), after_dashes_.end());
              return attach(name_, text_, words_, json_);
            }),
        "  sgang attach fashion\n  sgang attach fashion --rank worker-1 -- nvidia-smi -L"));
    attaching.add_option("COMMAND", words_, "By default, your shell");
    attaching.add_option("-i,--rank,--instance", text_, "Such as worker-1; by default, the first");
    with_json(add(app_, "cancel", "End jobs; train saves first",
                  [this] { return cancel(words_, json_); }),
              "  sgang cancel fashion")
        .add_option("NAME", words_, "The jobs' names")
        ->required();
    auto& deleting = with_json(add(app_, "delete", "End jobs, and remove their records and logs",
                                   [this] { return delete_jobs(words_, delete_, json_); }),
                               "  sgang delete fashion\n  sgang delete try1 try2 --checkpoints");
    deleting.add_option("NAME", words_, "The jobs' names")->required();
    deleting.add_flag("--checkpoints", delete_.checkpoints, "Remove their checkpoints too");
    deleting.add_flag("--force", delete_.force, "Even with data that is not back in its bucket");
    auto& pruning = with_json(add(app_, "prune", "Remove the records and logs of old jobs",
                                  [this] { return prune(prune_, json_); }),
                              "  sgang prune --older-than 30d --dry-run");
    pruning
        .add_option("-s,--older-than,--since", prune_.age, "Those that ended longer ago, as in 30d")
        ->required();
    pruning.add_flag("--dry-run", prune_.dry_run, "Only say which");
    pruning.add_flag("--all", prune_.all,
                     "Those of every project and cluster, not only this one's");
    add(app_, "adopt", "Make a moved or renamed project's jobs those of this folder",
        [this] { return adopt(name_); })
        .add_option("OLD", name_, "Where this folder was")
        ->required();
    with_name(
        add(app_, "suspend", "Save a job and free its nodes", [this] { return suspend(name_); }));
    with_name(add(app_, "resume", "Queue a suspended job again", [this] {
      return resume(name_, flag_);
    })).add_flag("--this-environment", flag_, "With this shell's variables in place of its own");
    auto& scaling = with_name(add(app_, "scale", "Change an elastic job's number of replicas",
                                  [this] { return scale(name_, count_, text_); }));
    scaling.add_option("N", count_, "Between the job's min and max")->required();
    scaling.add_option("--partition", text_, "Where the added replicas run");
  }

  void add_checkpoint_commands() {
    CLI::App& group = *app_.add_subcommand("checkpoint", "List, verify and export checkpoints");
    group.require_subcommand(1)->footer("");
    const auto with_directory = [this](CLI::App& command) -> CLI::App& {
      command.add_option("DIR", name_, "A job's checkpoint.dir")->required();
      return command;
    };
    with_directory(add(group, "list", "Oldest first", [this] {
      return list_checkpoints(name_, json_);
    })).add_flag("--json", json_, "For programs");
    with_directory(add(group, "verify", "Read them all, and fail if any is damaged",
                       [this] { return verify_checkpoints(name_); }));
    auto& exporting =
        with_directory(add(group, "export", "Write the newest weights as safetensors",
                           [this] { return export_checkpoint(name_, text_, step_); }));
    exporting.add_option("OUT", text_, "The file to write")->required();
    exporting.add_option("--step", step_, "Take this step in place of the newest");
  }

  void add_zoo_commands() {
    CLI::App& group = *app_.add_subcommand("zoo", "Start, build and list models of your own");
    group.require_subcommand(1)->footer("");
    const auto with_directory = [this](CLI::App& command) -> CLI::App& {
      command.add_option("DIR", zoo_, "The model's directory; by default, here");
      return command;
    };
    with_directory(add(group, "init", "Write a model in C++, and a job for it, to start from",
                       [this] { return zoo_init(zoo_); }));
    with_directory(add(group, "build", "Build it with CMake, and print the path of each .so",
                       [this] { return zoo_build(zoo_, text_); }))
        .add_option("--image", text_, "ElasticDL's; no image is made");
    with_directory(add(group, "list", "The built-in models, and those that are built there",
                       [this] { return zoo_list(zoo_, json_); }))
        .add_flag("--json", json_, "For programs");
  }

  void add_data_commands() {
    CLI::App& group = *app_.add_subcommand("data", "List volumes, and copy a job's data back");
    group.require_subcommand(1)->footer("");
    auto& listing =
        add(group, "list", "The volumes that the site files name, and those in manifests",
            [this] { return data_list(job_.files, json_); });
    listing.add_option("FILE", job_.files, "Manifests of PersistentVolumes and their claims");
    listing.add_flag("--json", json_, "For programs");
    with_name(add(group, "push", "Copy to its buckets what a job that has ended could not",
                  [this] { return data_push(name_); }));
  }

  void add_cluster_commands() {
    auto& showing =
        add(app_, "fabric", "Show this node's ports and GPUs, and what each rank would use",
            [this] { return show_fabric(fabric_, json_); });
    showing.add_flag("--json", json_, "For programs");
    showing.add_option("--sysfs", fabric_.sysfs, "Read a copy of /sys")
        ->check(CLI::ExistingDirectory);
    showing.add_option("--fabric", fabric_.fabric, "As the job's key")
        ->check(CLI::IsMember({"auto", "infiniband", "roce", "tcp", "none"}));
    showing
        .add_option("--ranks", fabric_.ranks, "So many with no GPU, in place of one for each GPU")
        ->check(CLI::Range(1, 4096));
    CLI::App& checking =
        add(app_, "doctor", "Check this site, an allocation, or a new one made with srun's options",
            nullptr);
    checking.allow_extras()->callback([this, &checking] {
      action_ = [this, options = checking.remaining()] {
        return run_doctor(options, text_, json_);
      };
    });
    checking.add_flag("--json", json_, "For programs");
    checking.add_option("--directory", text_,
                        "The one that the nodes must share; by default $SGANG_HOME");
  }

  void add_sandbox_command() {
    auto& command = add(app_, "sandbox", "Run a shell, or -- COMMAND, in a private Slurm cluster",
                        [this] { return run_sandbox(); });
    command.add_option("--nodes", sandbox_.nodes, "How many nodes")
        ->check(CLI::Range(1, sandbox::most_nodes))
        ->capture_default_str();
    command.add_option("--cpus", sandbox_.cpus, "CPUs that Slurm may hand out on each")
        ->check(CLI::Range(1, 1024))
        ->capture_default_str();
    command.add_option("--gpus", sandbox_.gpus, "Stand-in GPUs on each: a count, or TYPE:COUNT")
        ->allow_extra_args(false);
    command.add_option("--conf", sandbox_.conf, "A line to add to slurm.conf")
        ->allow_extra_args(false);
    command.add_option("--share", shared_, "A directory under /tmp that all nodes should see")
        ->check(CLI::ExistingDirectory)
        ->allow_extra_args(false);
    for (const auto& [action, help] : {std::pair("kill", "Cut a node's power"),
                                       {"start", "Boot a node that was killed"},
                                       {"cut", "Pull a node's cable"},
                                       {"mend", "Put its cable back"},
                                       {"slow", "Let only 200 Mbit/s reach a node"}}) {
      command.add_option(fmt::format("--{}-node", action), node_orders_[action], help)
          ->type_name("NODE")
          ->group("From inside a sandbox");
    }
  }

  int run_sandbox() {
    std::erase_if(node_orders_, [](const auto& order) { return order.second.empty(); });
    for (const auto& [action, node] : node_orders_) sandbox::control(action, node);
    if (!node_orders_.empty()) return 0;
    if (!site().policy.sandbox) throw InputError("this site's policy forbids the sandbox");
    store::secure_home();
    sandbox_.shared.assign(shared_.begin(), shared_.end());
    sandbox_.shared.push_back(store::home());
    sandbox_.command = {after_dashes_, plan::outside_any_job(process::current_environment())};
    return sandbox::run(sandbox_);
  }

  // For batch scripts, srun and the SPANK plugin. A queued script outlives an upgrade, so these
  // too must keep working.
  void add_internal_commands() {
    const auto hidden = [this](const char* name, std::function<int()> action) -> CLI::App& {
      return *add(app_, name, "", std::move(action)).group("");
    };
    auto& keeper = hidden("batch", [this] { return batch(name_, text_); });
    keeper.add_option("--record", name_);
    keeper.add_option("--foreground", text_);

    auto& supervising =
        hidden("supervise", [this] { return supervisor::supervise(store::Record(name_)); });
    supervising.add_option("RECORD", name_)->required();

    hidden("stage-in", [this] { return stage(name_, false); }).add_option("RECORD", name_);
    hidden("stage-out", [this] { return stage(name_, true); }).add_option("RECORD", name_);

    hidden("tensorboard", [this] {
      return rank::run_tensorboard(store::Record(name_));
    }).add_option("RECORD", name_);

    hidden("agent", [this] {
      return rank::run_agent(name_.empty() ? std::nullopt : std::optional(store::Record(name_)));
    }).add_option("--join", name_);

    auto& checking =
        hidden("plugin-check", [this] { return plugin_check(name_, flag_, after_dashes_); });
    checking.add_option("--job", name_)->required();
    checking.add_flag("--allocates", flag_);
    auto& rendezvous =
        hidden("plugin-meet", [this] { return plugin_meet(text_, count_, after_dashes_); });
    rendezvous.add_option("--framework", text_);
    rendezvous.add_option("--srun", count_);
    hidden("plugin-task", [this] {
      return plugin_task(text_, after_dashes_);
    }).add_option("--framework", text_);
  }

  CLI::App app_{"Distributed training for Slurm clusters.", "sgang"};
  std::function<int()> action_;

  std::vector<std::string> after_dashes_;
  JobArguments job_;
  FabricArguments fabric_;
  LogArguments logs_;
  DashboardArguments dashboard_;
  std::vector<std::string> words_;
  sandbox::Options sandbox_;
  std::vector<std::string> shared_;
  std::map<std::string, std::string> node_orders_;
  std::string name_;
  std::string text_;
  std::string zoo_ = ".";
  std::optional<uint64_t> step_;
  int count_ = 0;
  bool json_ = false;
  DeleteArguments delete_;
  PruneArguments prune_;
  bool flag_ = false;
};

}  // namespace

int main(std::vector<std::string> arguments) {
  // What follows these is in another program's syntax.
  const std::map<std::string, std::function<int(std::vector<std::string>)>> verbatim{
      {"run", run},
      {"train", train},
      {"task", task},
      {"unwrap", unwrap},
      {"intercept", intercept},
      {"once", once},
      {"enter", enter},
      {"entered", entered},
      {"beside", beside},
      {"node-setup", node_setup}};
  if (!arguments.empty() && verbatim.contains(arguments[0])) {
    return verbatim.at(arguments[0])({arguments.begin() + 1, arguments.end()});
  }
  if (!arguments.empty() && arguments[0] == "setup-programs")
    rank::run_setup_programs({{arguments.begin() + 1, arguments.end()}});
  if (is_arena_line(arguments)) return arena(std::move(arguments));
  // kubectl takes the plural too.
  if (arguments.size() > 1 && arguments[0] == "top" &&
      (arguments[1] == "nodes" || arguments[1] == "jobs")) {
    arguments[1].pop_back();
  }
  std::vector<std::string> command;
  const auto dashes = std::ranges::find(arguments, "--");
  if (dashes != arguments.end() && (arguments[0] == "sandbox" || arguments[0] == "attach" ||
                                    arguments[0].starts_with("plugin-"))) {
    command.assign(dashes + 1, arguments.end());
    arguments.erase(dashes, arguments.end());
  }
  return Parser(std::move(command)).run(std::move(arguments));
}

}  // namespace sgang::cli
