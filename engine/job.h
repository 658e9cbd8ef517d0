#pragma once

#include "engine/data/dataset.h"
#include "engine/strategy/strategy.h"

namespace sgang::engine {

// What one rank computes on. Throws InputError if the job asks for a GPU that cannot be used.
struct Hardware {
  explicit Hardware(const Config& config);
  Processors processors() const { return {on_gpu ? *on_gpu : *host, *host}; }

  std::unique_ptr<cuda::Compute> host;
  std::unique_ptr<cuda::Device> gpu;
  std::unique_ptr<cuda::Compute> on_gpu;
  std::string description = "a CPU";  // what decides how its sums are rounded
};

// The data, the model and the strategy that a Config describes, made in that order.
struct Job {
  explicit Job(Config given) : config(std::move(given)) {}

  void read_pretrained_settings();
  // As the newest checkpoint has it.
  KnownData known_data() const;
  // With an empty `cache`, nothing is written.
  void read_data(const fs::path& cache);
  void make_model(Processors processors);

  Config config;
  Data data;
  std::unique_ptr<Zoo> zoo;
  std::unique_ptr<Model> model;
  std::unique_ptr<Strategy> strategy;
};

}  // namespace sgang::engine
