#include "launcher/jobfile/job_file.h"

#include "launcher/job/expand.h"
#include "launcher/job/result_settings.h"
#include "launcher/job/submission.h"
#include "launcher/jobfile/canonical.h"
#include "support/support.h"

namespace sgang::test {
namespace {

const std::string clean_job = R"(name: fashion
slurm: {partition: gpu, time: 90m}
roles:
  worker:
    replicas: 4
    memory: 4Gi
train:
  data: /data/fashion
  batch: 128
  optimizer: {type: adam, lr: 0.001}
checkpoint: {dir: ckpt, every: 200}
)";

spec::JobSpec parse(const std::string& text, const std::vector<std::string>& overrides = {}) {
  return spec::parse_job(text, "job.yaml", "/jobs", {overrides, "/home/checkpoints"}).job;
}

spec::JobSpec train_job(const std::string& train, const std::string& roles = "") {
  return parse(fmt::format("{{name: a, roles: {{{}}}, train: {{data: d, {}}}}}", roles, train));
}

std::string with(std::string_view from, std::string_view to, std::string text = clean_job) {
  REQUIRE(text.find(from) != std::string::npos);
  return text.replace(text.find(from), from.size(), to);
}

std::string utf16(std::string_view ascii) {
  std::string wide = "\xFF\xFE";
  for (const char c : ascii) wide += {c, '\0'};
  return wide;
}

std::string repeated(std::string_view text, size_t times) {
  return join(std::vector<std::string>(times + 1), text);
}

}  // namespace

TEST_CASE("a job file gives its values, and defaults for the rest") {
  const spec::JobSpec job = parse(clean_job);
  CHECK(job.name == "fashion");
  CHECK(job.slurm == std::vector<spec::SlurmOption>{{"partition", "gpu"}, {"time", "01:30:00"}});
  CHECK(job.ranks() == 4);
  CHECK(job.roles[0].memory == spec::Mebibytes{4096});
  CHECK(job.train->optimizer.lr == 0.001);
  CHECK(job.train->hidden == std::vector<uint64_t>{500});
  CHECK(job.checkpoint.dir == "/jobs/ckpt");
  CHECK(job.checkpoint.every_steps == 200);
  CHECK(job.workdir == "/jobs");
  CHECK(parse("{name: a, command: x}").checkpoint.dir == "/home/checkpoints/a");
  CHECK(parse(with("/data/fashion", "~/d")).train->data == "${HOME}/d");
  CHECK(parse(with("200", "5m")).checkpoint.every_seconds == 300);
  CHECK(parse(R"({"name": "a", "command": "\ud83d\ude00"})").command.script == "\U0001F600");
}

TEST_CASE("ordinary spellings give the same job") {
  const std::string wanted = spec::canonical_job(parse(clean_job));
  for (const std::string& text : {
           join(split(clean_job, '\n'), "\r\n"),
           join(split(clean_job, '\n'), "\r"),
           "\xEF\xBB\xBF" + clean_job,
           utf16(clean_job),
           wanted,
           "---\n# café\n" + clean_job + "---\n",
           "x-base: &base {replicas: 4, memory: 1G}\n" + with("replicas: 4", "<<: *base"),
           "x-a: &a {replicas: 4}\nx-b: &b {replicas: 9}\n" + with("replicas: 4", "<<: [*a, *b]"),
           with("replicas: 4", "replicas: \"4\""),
           with("replicas: 4", "replicas: {min: 4, max: 4}"),
           with("128", "128.0"),
           with("0.001", "1e-3"),
           with("0.001", "'1.0E-3'"),
           with("adam", "Adam"),
           with("{type: adam, lr: 0.001}", "adam"),
           with("4Gi", "4G"),
           with("4Gi", "4096M"),
           with("4Gi", "4 GB"),
           with("90m", "1:30:00"),
           with("90m", "90"),
           with("90m", "1h30m"),
           with("90m", "1.5 hours"),
           with("90m", "0-1:30"),
           with("90m", "90m, ntasks: 4, cpus_per_task: 1"),
           with("ckpt", "./ckpt/"),
       }) {
    CAPTURE(text);
    CHECK(spec::canonical_job(parse(text)) == wanted);
  }
}

TEST_CASE("any two of replicas, nodes and per_node give the third") {
  for (const char* shape :
       {"nodes: 2, per_node: 3", "replicas: 6, nodes: 2", "replicas: 6, per_node: 3"}) {
    const spec::Role role =
        parse(fmt::format("{{name: a, command: x, roles: {{w: {{{}}}}}}}", shape)).roles[0];
    CHECK(std::tuple(role.max_replicas, role.nodes, role.per_node) == std::tuple(6, 2, 3));
  }
}

TEST_CASE("a mistake is refused with its place and cause") {
  const std::vector<std::pair<std::string, std::string>> cases{
      {with("replicas", "replica"),
       R"(5:5: unknown key "replica" in roles.worker; did you mean "replicas"?)"},
      {with("batch", "batch_size"),
       R"(9:3: unknown key "batch_size" in train; did you mean "batch"?)"},
      {with("  batch", "batch"), "10:12: unexpected \":\""},
      {clean_job + "epochs: 2", "12:1: unknown key \"epochs\" here; did you mean train.epochs?"},
      {"train: {data: d, collectives: mpi}",
       "1:18: unknown key \"collectives\" here; did you mean collectives at the top level?"},
      {with("partition", "partiton"),
       R"(2:9: unknown key "partiton" in slurm; did you mean "partition"?)"},
      {with("adam", "adma"),
       R"(10:21: train.optimizer.type cannot be "adma"; did you mean "adam"?)"},
      {with("128", "many"), "9:10: train.batch must be a whole number from 1 to"},
      {with("128", "[1]"),
       "9:3: train.batch must be a whole number from 1 to 16777216, not a list"},
      {with("128", "1.5"), "9:10: train.batch must be a whole number"},
      {with("replicas: 4", "replicas: 0"), "5:15: roles.worker.replicas must be a whole number"},
      {with("replicas: 4", "replicas: {min: 3, max: 2}"), "5:5: roles.worker.replicas needs a max"},
      {with("memory: 4Gi", "nodes: 3"), "5:5: 4 replicas cannot be placed evenly over 3 nodes"},
      {with("0.001", "-1"), "10:31: train.optimizer.lr must be a number above 0"},
      {with("0.001", ".nan"), "10:31: train.optimizer.lr must be a number"},
      {with("lr: 0.001", "momentum: 0.9"), "10:27: momentum is for sgd, not for adam"},
      {with("4Gi", "4096"), "6:13: roles.worker.memory must be an amount above zero with a unit"},
      {with("90m", "soon"), "2:31: slurm.time must be a time"},
      {with("time: 90m", "ntasks: 3"), "2:25: slurm.ntasks disagrees with the roles"},
      {with("time: 90m", "mem: 1G"), "2:25: slurm.mem and the role's memory are both given"},
      {with("gpu", "\"a\\n#SBATCH b\""), "2:20: slurm.partition must be one line"},
      {clean_job + "name: again", "12:1: duplicate key \"name\"; it is first given on line 1"},
      {clean_job + "command: x", "12:1: a job has train or command, not both"},
      {clean_job + "---\nname: b", "13:1: a second document starts here"},
      {with("batch: 128", "steps: 1\n  epochs: 1"), "9:3: train has both epochs and steps"},
      {with("  batch", "\tbatch"), "9:1: a tab indents this line"},
      {with("  batch", "\u00A0\u00A0batch"), "9:1: a no-break or wide space"},
      {with("name: ", "name:"), "1:1: a space is missing after \"name:\""},
      {with("fashion", "../up"), "1:1: \"../up\" cannot name a job"},
      {with("/data/fashion", "${DATA"), "8:9: train.data: \"${\" is not closed"},
      {with("/data/fashion", "$DATA/x"), "8:9: $DATA is not set; write ${DATA}"},
      {with("/data/fashion", "/caf\xE9"), "8:13: this is not UTF-8"},
      {with("/data/fashion", "!include x"), "8:9: the tag \"!include\" is not supported"},
      {clean_job + "workdir: \"open\n", "12:10: this quote is never closed"},
      {"a: &a [*a]", "1:8: this alias is inside the value that it names"},
      {"name: a\ncommand: [python a/b.py]", "2:11: \"python a/b.py\" would be one program's name"},
      {with("name: ", "name:\u00A0"), "1:1: a no-break space follows"},
      {"name: a", "1:1: the job needs train or command"},
      {"", "1:1: the file is empty"},
      {",", "1:1: "},
  };
  for (const auto& [text, message] : cases) {
    CAPTURE(text);
    CHECK_THROWS_WITH(parse(text), Catch::StartsWith("job.yaml:" + message));
  }
}

TEST_CASE("a model and an optimizer bring their own defaults, and sections have short forms") {
  const auto bert = *train_job("model: BERT, optimizer: adamw, schedule: cosine").train;
  CHECK(std::tuple(bert.batch, bert.optimizer.lr, bert.optimizer.weight_decay,
                   bert.schedule.type) == std::tuple(8U, 1e-4, 0.01, engine::ScheduleType::cosine));
  const auto own =
      *train_job("model: b/m.so, options: {width: 3}, precision: fp16, loss_scale: 8").train;
  CHECK(own.model.library == "/jobs/b/m.so");
  CHECK(own.options.at("width") == "3");
  CHECK(std::tuple(own.loss_scale.dynamic, own.loss_scale.initial) == std::tuple(false, 8.0));
  CHECK(
      parse(clean_job, {"train.schedule=linear", "train.schedule.warmup=5"}).train->schedule.type ==
      engine::ScheduleType::linear);
}

TEST_CASE("a key of train that does not apply is refused") {
  const std::vector<std::array<std::string, 3>> cases{
      {"model: net.py", "", "or the path of a .so"},
      {"options: {a: b}", "", "train.options is for your own model, not the mlp"},
      {"bert: {layers: 2}", "", "train.bert is for model: bert"},
      {"model: bert, classes: 3", "", "train.classes is not for bert"},
      {"model: bert, bert: {heads: 3}", "", "3 heads do not divide the hidden size, 256"},
      {"model: bert, bert: {pretrained: p, lowercase: no}", "", "beside bert.pretrained"},
      {"loss_scale: 8", "", "is for precision: fp16, not fp32"},
      {"precision: fp16, loss_scale: {dynamic: no, window: 5}", "", "is for a dynamic scale"},
      {"precision: fp16, loss_scale: {initial: 0.5}", "", "below its least"},
      {"schedule: {final_lr: 0}", "", "of type linear or cosine"},
      {"schedule: {warmup: 1, warmup_shape: log}", "", "at least 2"},
      {"schedule: {type: linear, warmup: 9, steps: 9}", "", "more than the warm-up"},
      {"offload: true", "", "train.offload is for the strategies zero1"},
      {"strategy: zero1, compression: fp16", "", "is for the strategy allreduce, not zero1"},
      {"ps: {async: true}", "", "train.ps is for the strategy ps"},
      {"strategy: ps, ps: {staleness: 2}", "", "is for ps.async: true"},
      {"strategy: ps, ps: {async: true, grads_to_wait: 2}", "", "is for synchronous servers"},
      {"strategy: ps, ps: {async: true}, reproducible: true", "", "cannot be reproducible"},
      {"micro_batch: 4, reproducible: true", "", "train.shards cuts the batch"},
      {"strategy: zero2", "worker: {}, ps: {}", "the role ps is for train.strategy: ps"},
      {"strategy: ps", "a: {}, ps: {}, b: {}", "takes one role beside ps"},
      {"strategy: ps", "ps: {replicas: {min: 1, max: 2}}", "is fixed"},
      {"strategy: ps", "ps: {gpus: 1}", "uses no GPU"},
      {"", "worker: {gpus: 2}", "one rank for each GPU"},
  };
  for (const auto& [train, roles, message] : cases) {
    CAPTURE(train, roles);
    CHECK_THROWS_WITH(train_job(train, roles),
                      Catch::StartsWith("job.yaml:1:") && Contains(message));
  }
}

TEST_CASE("parameter servers come after the workers, and are not counted as workers") {
  const auto job = train_job("strategy: ps, reproducible: true, shards: 2",
                             "ps: {replicas: 3}, w: {replicas: 2}");
  CHECK(std::tuple(job.roles[0].name, job.servers(), job.ranks()) == std::tuple("w", 3, 5));
  const auto added = train_job("strategy: ps", "w: {cpus: 4, memory: 1G}");
  CHECK(std::tuple(added.servers(), added.heterogeneous()) == std::tuple(1, false));
}

TEST_CASE("a checkpoint records what affects the result, and not how it is computed") {
  const auto settings = [](const std::string& train) {
    return spec::result_settings(train_job(train));
  };
  for (const char* same : {"strategy: zero3, offload: true, micro_batch: 2", "test_data: t",
                           "strategy: ps, ps: {async: true, staleness: 1}",
                           "precision: fp32, schedule: {type: constant, warmup: 0}, clip: 0"}) {
    CHECK(settings(same) == settings(""));
  }
  CHECK(settings("").size() == 12);  // as the first release stored them
  for (const char* other : {"precision: bf16", "clip: 1", "schedule: cosine", "label: y"}) {
    CHECK(settings(other) != settings(""));
  }
  CHECK(settings("model: a/m.so") == settings("model: b/m.so"));
  CHECK(settings("model: a/m.so") != settings("model: a/n.so"));
  CHECK(settings("model: bert, bert: {pretrained: a}") ==
        settings("model: bert, bert: {pretrained: b}"));
}

TEST_CASE("input past a limit is refused") {
  std::string laughs = "x-0: &a0 [a, a, a, a, a, a, a, a, a]\n";
  for (int i = 1; i < 30; ++i) {
    laughs += fmt::format("x-{0}: &a{0} [{1}a]\n", i, repeated(fmt::format("*a{}, ", i - 1), 9));
  }
  CHECK_THROWS_WITH(parse(laughs), Contains("limit of 20000 values"));
  CHECK_THROWS_WITH(parse("x-a: &a " + repeated("a", 100'000) + "\nx-b: [*a, *a, *a]"),
                    Contains("256 KiB of text"));
  CHECK_THROWS_WITH(parse(repeated("[", 100'000)), Contains("deeper than the limit of 32"));
  CHECK_THROWS_WITH(parse(repeated("- ", 100'000)), Contains("deeper than the limit of 32"));
  CHECK_THROWS_WITH(parse(clean_job + repeated("#", 300'000)), Contains("limit of 256 KiB"));
}

TEST_CASE("--set overrides the file, and what the file says another way") {
  const std::string job =
      with("replicas: 4", "nodes: 2\n    per_node: 2", with("batch: 128", "epochs: 3"));
  const spec::JobSpec set =
      parse(job, {"train.steps=7", "roles.worker.replicas=3", "train.hidden=[8, 4]", "env.A=b: c"});
  CHECK(set.train->steps == 7);
  CHECK(set.ranks() == 3);
  CHECK(parse(job, {"roles.worker.replicas=6"}).roles[0].nodes == 3);
  CHECK_THROWS_WITH(parse(job, {"roles.workers.cpus=2"}), Contains("did you mean \"worker\""));
  CHECK(set.train->hidden == std::vector<uint64_t>{8, 4});
  CHECK(set.env[0].second == "b: c");
  CHECK(parse(with("{type: adam, lr: 0.001}", "sgd"), {"train.optimizer.lr=0.5"})
            .train->optimizer.type == engine::OptimizerType::sgd);
  CHECK_THROWS_WITH(parse(job, {"train.epoch=1"}),
                    "--set train.epoch: unknown key \"epoch\" in train; did you mean \"epochs\"?");
  CHECK_THROWS_WITH(parse(job, {"train"}), Contains("expected KEY=VALUE"));
}

TEST_CASE("whatever is accepted survives being stored, and all else is an InputError") {
  Random random(1);
  const std::string rich =
      "x-a: &a {A: '${B:-c}', D: null}\nenv: {<<: *a}\nrestart: {max: 2}\n" + clean_job;
  const std::string modern = R"(name: a
roles: {ps: {replicas: 2}, w: {gpus: 1}}
train: {data: d, model: bert, bert: {heads: 4}, precision: fp16, loss_scale: 8, strategy: ps,
        ps: {grads_to_wait: 2}, optimizer: adamw, schedule: {type: cosine, warmup: 10}})";
  int accepted = 0;
  for (int i = 0; i < 2000; ++i) {
    const std::string text = random.mutate(i % 2 == 0 ? rich : modern);
    CAPTURE(text);
    spec::JobSpec job;
    try {
      job = parse(text);
    } catch (const InputError& error) {
      REQUIRE(std::string_view(error.what()).starts_with("job.yaml:"));
      continue;
    }
    ++accepted;
    const spec::JobSpec again = spec::decode_submission(spec::encode_submission({job})).job;
    REQUIRE(spec::canonical_job(again) == spec::canonical_job(job));
  }
  CHECK(accepted > 20);
}

TEST_CASE("times and amounts of memory read back as they are written") {
  Random random(2);
  for (int i = 0; i < 500; ++i) {
    const spec::Seconds time(random.between(1, 1 << random.between(1, 27)));
    REQUIRE(spec::parse_duration(spec::format_duration(time)) == time);
    REQUIRE(spec::parse_duration(spec::format_slurm_time(time)) == time);
    const spec::Mebibytes memory{random.below(1000) << random.below(12)};
    REQUIRE(spec::parse_memory(spec::format_memory(memory)) == memory);
  }
}

TEST_CASE("only ${VAR} and ${VAR:-default} expand") {
  const spec::Environment environment{{"A", "x ${B} y"}, {"EMPTY", ""}};
  CHECK(spec::expand("${A}|$A|$(a)|$${A}|${EMPTY}|${EMPTY:-d}|${NO:-}", environment) ==
        "x ${B} y|$A|$(a)|${A}||d|");
  CHECK_THROWS_WITH(spec::expand("${NO}", environment), Contains("NO is not set"));
  Random random(3);
  for (int i = 0; i < 500; ++i) {
    const std::string text = random.mutate("$${a}$${}${b}$$");
    REQUIRE(spec::expand(spec::escape_variables(text), {}) == text);
  }
}

}  // namespace sgang::test
