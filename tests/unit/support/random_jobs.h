#pragma once

#include <set>

#include "launcher/jobfile/job_file.h"
#include "launcher/jobfile/keys/keys.h"
#include "support.h"

namespace sgang::test {

// Draws valid jobs from the whole table of keys.
class RandomJobs {
 public:
  explicit RandomJobs(uint64_t seed) : random_(seed) {}

  // Starts from one of a few kinds of job, and keeps each drawn key that the job accepts.
  spec::JobSpec next() {
    const std::string text = fmt::format("{{name: j, {}}}", random_.pick(starts));
    spec::ReadOptions options{.checkpoint_root = "/home/checkpoints"};
    spec::JobSpec job = spec::parse_job(text, "job.yaml", "/jobs", options).job;
    // Keys that few jobs accept are tried until one has.
    std::vector<std::string> tries = unused();
    tries.resize(std::min<size_t>(tries.size(), 5));
    while (tries.size() < 30) tries.emplace_back(random_.pick(spec::keys()).path);
    for (const std::string& key : tries) {
      if (key.starts_with("train.") && !job.train) continue;
      std::string path = key;
      if (path.starts_with("roles.*")) path.replace(6, 1, random_.pick(job.roles).name);
      options.overrides.push_back(path + "=" + random_.pick(values_for(key)));
      try {
        job = spec::parse_job(text, "job.yaml", "/jobs", options).job;
        used_.insert(key);
      } catch (const InputError&) {
        options.overrides.pop_back();
      }
    }
    return job;
  }

  // The keys that no job has had yet.
  std::vector<std::string> unused() const {
    std::vector<std::string> paths;
    for (const spec::Key& key : spec::keys()) {
      if (!used_.contains(std::string(key.path))) paths.emplace_back(key.path);
    }
    return paths;
  }

 private:
  static constexpr std::array starts{
      "command: x",
      "command: [python, a.py], roles: {chief: {}, worker: {replicas: 2}}",
      "command: [torchrun, --nproc_per_node=2, a.py], restart: {requeue: 2}",
      "command: [x], reproducible: true",
      "train: {data: d}",
      "train: {data: d, optimizer: sgd, strategy: zero2, schedule: {type: cosine, warmup: 2}}",
      "train: {data: d, model: bert, precision: fp16, reproducible: true}",
      "train: {data: d, model: bert, bert: {pretrained: p}, strategy: ps, ps: {async: true}}",
      "train: {data: d, model: m.so, strategy: ps}"};

  // By the last part of the key. Any other key is tried with plain values.
  static std::vector<std::string> values_for(const std::string& key) {
    static const std::map<std::string, std::string> values{
        {"slurm",
         "{partition: p}|{constraint: a, qos: q}|{time: 90m, exclusive: true, --own: v, "
         "requeue: false, output: o-%j, mem-per-cpu: 1G}"},
        {"srun", "{label: true, cpu-bind: cores, --own: true}"},
        {"gpu_request", "gres|gpus-per-node|gpus-per-task"},
        {"replicas", "4|{min: 1, max: 4}"},
        {"gpus", "1|a100:1"},
        {"memory", "all|1536M|4Gi"},
        {"command", "[y, '${A:-b}', '']|y --z"},
        {"restart", "never|always|exit-code"},
        {"policy", "never|always|exit-code"},
        {"env", "{B: '${A:-b}', A: null, C: ''}"},
        {"args", "[-v, 'a b']"},
        {"secrets", "{T: {value: hunter2}, F: {file: f}, E: {env: OTHER}}"},
        {"image",
         "ubuntu:24.04|{uri: 'docker://u:hunter2@r.example/i', runtime: pyxis, fallback: host, "
         "args: [-x], workdir: true, writable: true}"},
        {"volumes",
         "[set:/a, '/data:/b:ro', {mount: /c, nfs: 'h:/e', sub_path: s}, {mount: /d, scratch: "
         "true}]|"
         "[{mount: /e, bucket: b/p, endpoint: 'http://e.example', region: r, provider: Minio, "
         "access_key: {file: k}, secret_key: {value: hunter2}}]|"
         "[{mount: /f, mode: '0400', files: {t: text, e: '', b: {hex: ff00}, z: {hex: '00'}, "
         "s: {value: hunter2}}}]"},
        {"code",
         "src|{git: 'https://u:hunter2@g.example/r', ref: v1, mount: /code, max_size: 1G}|"
         "{rsync: 'h:/src', keep_name: true}"},
        {"node_setup",
         "ls|{a: {command: x}}|{b: {image: i, args: [y], workdir: /w, env: {A: b}, role: worker, "
         "secrets: {S: {value: hunter2}}, volumes: ['/d:/d'], each: job}, a: {command: [z]}}"},
        {"tensorboard", "true|{logdir: l, public: true}"},
        {"model", "cnn|lib/own.so|'${MODEL}'"},
        {"options", "{width: 3, depth: two}"},
        {"ignore", "[]|[id, 2]"},
        {"type", "adamw|sgd|linear|cosine"},
        {"warmup_shape", "log"},
        {"precision", "bf16|fp16"},
        {"strategy", "ps|zero1|zero3"},
        {"compression", "fp16|bf16"},
        {"framework", "pytorch|tensorflow|deepspeed|horovod|mpi|lightning|jax"},
        {"launch", "per-node"},
        {"modules", "[m/1, n]|{purge: true, use: [d], load: [m]}"},
        {"collectives", "ucx|nccl|mpi"},
        {"fabric", "infiniband|roce|tcp|none"},
        {"success", "worker|worker-0"},
        {"signal", "USR1"}};
    const auto found = values.find(key.substr(key.rfind('.') + 1));
    return split(found == values.end() ? plain_values(key) : found->second, '|');
  }

  // Those of the type of the key's default.
  static std::string plain_values(const std::string& key) {
    const Json usual = spec::default_of(*std::ranges::find(spec::keys(), key, &spec::Key::path));
    if (usual.is_boolean()) return "true|false";
    if (usual.is_number_float()) return "0.25|1e-5|4";
    return usual.is_number() ? "4|16" : "4|16|0.5|true|90s|1h30m";
  }

  Random random_;
  std::set<std::string> used_;
};

}  // namespace sgang::test
