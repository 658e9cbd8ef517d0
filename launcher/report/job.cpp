#include "launcher/report/job.h"

#include "base/text.h"
#include "launcher/report/failure.h"
#include "launcher/report/figures.h"
#include "launcher/report/outputs.h"
#include "launcher/report/tunnel.h"

namespace sgang::report {
namespace {

Json text_or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

Json ranks_of(const store::Status& status) {
  Json ranks = Json::array();
  for (const store::RankStatus& rank : status.ranks) {
    ranks.push_back({{"role", rank.role},
                     {"index", rank.index},
                     {"node", text_or_null(rank.node)},
                     {"pid", rank.pid},
                     {"state", store::name_of(rank.state)},
                     {"transport", rank.transport}});
  }
  return ranks;
}

Json wait_of(const store::SlurmView& slurm) {
  if (slurm.waits_for.empty()) return {};
  return {{"reason", slurm.waits_for},
          {"meaning", text_or_null(explain_wait(slurm.waits_for))},
          {"expected_start", time_or_null(slurm.expected_start_ms)}};
}

Json gpus_of(const spec::JobSpec& job, const store::Status& status) {
  int allocated = 0;
  for (const auto& [node, resources] : held(job, status)) allocated += resources.gpus;
  Json devices = Json::array();
  for (const store::GpuStatus& gpu : status.gpus) {
    if (status.state == store::State::Running) devices.push_back(to_json(gpu));
  }
  return {{"requested", requested(job).gpus}, {"allocated", allocated}, {"devices", devices}};
}

}  // namespace

Json time_or_null(std::optional<int64_t> ms) { return ms ? Json(format_utc(*ms)) : Json(); }

Json to_json(const store::GpuStatus& gpu) {
  return {{"node", gpu.node},
          {"uuid", gpu.uuid},
          {"name", gpu.name},
          {"utilization", gpu.utilization},
          {"memory_used", gpu.memory_used},
          {"memory_total", gpu.memory_total}};
}

Json tensorboard_of(const queue::Observed& job) {
  const auto& [record, status] = job;
  const bool live = status.state < store::State::Suspended && record.supervised(status);
  if (!live || !record.submission().job.tensorboard) return {};
  const store::Board board = record.board().value_or(store::Board{});
  const auto when_up = [&](const std::string& text) {
    return board.port != 0 ? Json(text) : Json();
  };
  return {{"url", when_up(fmt::format("http://{}:{}{}", board.node, board.port, board.path))},
          {"local_url", when_up(fmt::format("http://localhost:{}{}", board.port, board.path))},
          {"ssh", when_up(tunnel_to(board.node, board.port))},
          {"logdir", when_up(board.logdir)},
          {"error", text_or_null(board.error)}};
}

Json unsent_data_of(const queue::Observed& job) {
  if (!store::has_ended(job.status.state)) return {};
  const std::vector<std::string> copies = unsent_data(job.record);
  if (copies.empty()) return {};
  return {{"directories", copies}, {"command", push_command(job.record)}};
}

Json describe(const queue::Observed& job) {
  const auto& [record, status] = job;
  const spec::JobSpec spec = record.submission().job;
  Json events = Json::array();
  for (const store::Event& event : status.events) {
    events.push_back({{"time", format_utc(event.time_ms)}, {"text", event.text}});
  }
  Json setbacks = Json::array();
  for (const store::Setback& setback : status.setbacks) {
    setbacks.push_back({{"time", format_utc(setback.time_ms)},
                        {"step", setback.step},
                        {"kind", enum_name(setback.kind)},
                        {"cause", setback.cause}});
  }
  Json failure;
  if (const auto found = failure_of(job)) {
    failure = {{"rank", text_or_null(found->source)},
               {"node", text_or_null(found->node)},
               {"out_of_memory", text_or_null(found->out_of_memory)},
               {"last_lines", found->last_lines}};
  }
  const bool running = status.state == store::State::Running;
  const store::Owner owner = record.owner();
  return {{"name", record.name()},
          {"full_name", record.id()},
          {"project", owner.project},
          {"cluster", text_or_null(owner.cluster)},
          {"kind", store::shape_of(spec).kind},
          {"state", store::name_of(status.state)},
          {"reason", status.reason},
          {"exit_code", status.exit_code},
          {"waiting", wait_of(status.slurm)},
          {"failure", failure},
          {"slurm_error", text_or_null(status.slurm.error)},
          {"slurm_jobs", status.slurm_jobs},
          {"submitted", format_utc(record.submitted_ms())},
          {"started", time_or_null(started_ms(status))},
          {"ended", time_or_null(ended_ms(status))},
          {"time_limit", time_or_null(running ? status.time_limit_ms : std::nullopt)},
          {"restarts", status.restarts},
          {"replacements", status.replacements},
          {"rescues", status.rescues},
          {"restart_causes", setbacks},
          {"step", status.step},
          {"total_steps", status.total_steps},
          {"seconds_left", seconds_left(status)},
          {"allocated_seconds", status.ledger.allocated_seconds},
          {"useful_share", useful_share(status)},
          {"resumed_from", status.resumed_from},
          {"saved_step", status.saved_step},
          {"checkpoint_dir", text_or_null(checkpoints_of(record, status))},
          {"code", text_or_null(spec.snapshot)},
          {"unsent_data", unsent_data_of(job)},
          {"metrics",
           {{"loss", status.loss},
            {"accuracy", status.accuracy},
            {"samples_per_second", status.samples_per_second},
            {"steps_per_second", status.steps_per_second},
            {"lr", status.lr},
            {"loss_scale", status.loss_scale},
            {"skipped_steps", status.skipped_steps},
            {"memory", status.memory},
            {"gpu_memory", status.gpu_memory}}},
          {"gpus", gpus_of(spec, status)},
          {"tensorboard", tensorboard_of(job)},
          {"ranks", ranks_of(status)},
          {"events", events},
          {"record", record.path().native()}};
}

}  // namespace sgang::report
