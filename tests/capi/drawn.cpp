// A rank of a job that test_drawn.py has drawn and described in the file `plan`. Its gradients are
// small whole numbers, which every type adds exactly, and each has an allocation of its own for
// AddressSanitizer to watch. Like the Python package, it goes on adding after SGANG_BROKEN.

#include <algorithm>
#include <array>
#include <bit>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "support.h"

namespace {

using namespace std::chrono_literals;

constexpr uint64_t batch = 8;
// A gradient's values repeat after so many, which divides no size of a bucket or fragment.
constexpr size_t period = 61;

struct Tensor {
  uint64_t count = 0;
  int32_t type = 0;
};
struct Death {
  int member = 0;
  uint64_t step = 0;
  std::string phase;
  bool others_late = false;
};
struct Plan {
  uint64_t steps = 0;
  uint64_t steps_in_epoch = 0;
  int32_t wire = -1;
  int scale = 1;
  std::string after_broken;  // "keep" the sum, "reopen" it, or "repeat" the step in vain
  std::vector<Tensor> tensors;
  std::vector<Death> deaths;
};

Plan read_plan() {
  std::ifstream file("plan");
  Plan plan;
  size_t tensors = 0;
  file >> plan.steps >> plan.steps_in_epoch >> plan.wire >> plan.scale >> plan.after_broken >>
      tensors;
  plan.tensors.resize(tensors);
  for (Tensor& tensor : plan.tensors) file >> tensor.count >> tensor.type;
  require(!file.fail());
  for (Death death; file >> death.member >> death.step >> death.phase >> death.others_late;)
    plan.deaths.push_back(death);
  return plan;
}

size_t width_of(int32_t type) { return std::array<size_t, 7>{1, 4, 8, 2, 2, 4, 8}.at(type); }

// The low bytes hold it.
uint64_t encode(uint32_t value, int32_t type) {
  const auto bits = std::bit_cast<uint32_t>(static_cast<float>(value));
  if (value == 0 || type <= SGANG_INT64) return value;
  if (type == SGANG_FLOAT16) return (bits >> 13) - ((127 - 15) << 10);
  if (type == SGANG_BFLOAT16) return bits >> 16;
  return type == SGANG_FLOAT32 ? bits : std::bit_cast<uint64_t>(static_cast<double>(value));
}

// Of the samples `first`, `first + stride` and so on.
uint32_t gradient(uint64_t step, size_t tensor, size_t place, uint64_t first, uint64_t stride) {
  uint32_t sum = 0;
  for (uint64_t sample = first; sample < batch; sample += stride)
    sum += (step * 31 + tensor * 17 + place * 7 + sample * sample) % 11;
  return sum;
}

class Rank {
 public:
  Rank() : weights_(plan_.tensors.size()) {}

  void train() {
    go_on(sgang_open(-1, &group_));
    go_on(sgang_run_open(group_, save, load, this, &run_));
    go_on(sgang_run_join(run_));
    sgang_run_progress(run_, &at_);
    open_sum();
    for (;;) {
      sgang_run_progress(run_, &at_);
      const bool done = at_.step == plan_.steps;
      const sgang_status status = go_on(done ? sgang_run_finish(run_) : sgang_step_begin(run_));
      // Only now is a broken generation sure to be done with them.
      gradients_.clear();
      if (status == SGANG_REGROUPED) continue;
      require(status == SGANG_OK);
      if (done) break;
      sum_gradients() ? update() : after_broken();
    }
    std::ofstream file("weights-" + std::to_string(member_));
    for (const float weight : weights_) file << static_cast<int64_t>(weight) << '\n';
    close();
  }

 private:
  static int32_t save(void* user, sgang_state* state) {
    std::vector<float>& weights = static_cast<Rank*>(user)->weights_;
    const sgang_buffer values{weights.data(), weights.size(), SGANG_FLOAT32, 0};
    return sgang_state_put(state, "weights/all", &values.count, 1, &values);
  }

  static int32_t load(void* user, const sgang_state* state) {
    const float* values = nullptr;
    uint64_t count = 0;
    if (sgang_state_get(state, "weights/all", &values, &count) != SGANG_OK) return 1;
    static_cast<Rank*>(user)->weights_.assign(values, values + count);
    return 0;
  }

  sgang_status go_on(sgang_status status) {
    require(status >= SGANG_BROKEN);
    if (status != SGANG_DISMISSED) return status;
    close();
    std::exit(0);
  }

  void close() {
    sgang_run_close(run_);
    sgang_sum_close(sum_);
    sgang_close(group_);
  }

  void open_sum() {
    go_on(sgang_sum_open(group_, at_.shards, plan_.wire, plan_.scale, nullptr, &sum_));
  }

  void come_to(std::string_view phase) const {
    for (const Death& death : plan_.deaths) {
      if (death.member != member_ || at_.step < death.step || death.phase != phase) continue;
      std::ofstream("dead-" + std::to_string(member_)).close();
      std::raise(SIGKILL);
    }
  }

  // Until the supervisor's news of a death has had time to come.
  void be_late() {
    for (Death& death : plan_.deaths) {
      if (death.member == member_ || death.step != at_.step) continue;
      if (!std::exchange(death.others_late, false)) continue;
      const std::string mark = "dead-" + std::to_string(death.member);
      for (int i = 0; i < 1000 && !std::filesystem::exists(mark); ++i)
        std::this_thread::sleep_for(1ms);
      std::this_thread::sleep_for(50ms);
    }
  }

  std::vector<char> gradient_of(size_t index, uint64_t first, uint64_t stride, int scale) const {
    const auto [count, type] = plan_.tensors[index];
    const size_t width = width_of(type);
    std::vector<char> bytes(count * width);
    for (size_t place = 0; place < std::min<size_t>(count, period); ++place) {
      const uint64_t bits = encode(scale * gradient(at_.step, index, place, first, stride), type);
      std::memcpy(&bytes[place * width], &bits, width);
    }
    for (size_t done = period * width; done < bytes.size(); done *= 2)
      std::memcpy(&bytes[done], bytes.data(), std::min(done, bytes.size() - done));
    return bytes;
  }

  bool sum_gradients() {
    uint32_t first = 0;
    uint32_t count = 0;
    require(sgang_sum_begin(sum_, &first, &count) == SGANG_OK);
    const uint64_t parts = at_.shards != 0 ? at_.shards : sgang_size(group_);
    const size_t tensors = plan_.tensors.size();
    for (uint32_t term = first; term < first + count; ++term) {
      // A sum has copied its earlier terms.
      if (term != first) gradients_.resize(gradients_.size() - tensors);
      come_to("before-forward");
      come_to("before-backward");
      be_late();
      for (size_t i = 0; i < tensors; ++i) {
        std::vector<char>& bytes = gradients_.emplace_back(gradient_of(i, term, parts, 1));
        const sgang_buffer buffer{bytes.data(), plan_.tensors[i].count, plan_.tensors[i].type, 0};
        go_on(sgang_sum_add(sum_, &buffer));
        if (i == at_.step % tensors) come_to("in-backward");
      }
      require(sgang_sum_next(sum_) == SGANG_OK);
      come_to("after-backward");
    }
    std::vector<char>& rank = gradients_.emplace_back(1, static_cast<char>(sgang_rank(group_)));
    const sgang_buffer shared{rank.data(), 1, SGANG_BYTE, 0};
    return go_on(sgang_step_reduce(run_, sum_, &shared)) == SGANG_OK;
  }

  void after_broken() {
    if (plan_.after_broken == "repeat") {
      require(!sum_gradients());
    } else if (plan_.after_broken == "reopen") {
      sgang_sum_close(sum_);
      open_sum();
    }
  }

  void update() {
    come_to("before-update");
    require(gradients_.back()[0] == 0);
    for (size_t i = 0; i < weights_.size(); ++i) {
      const int scale = plan_.tensors[i].type <= SGANG_INT64 ? 1 : plan_.scale;
      const std::vector<char> wanted = gradient_of(i, 0, 1, scale);
      require(std::memcmp(gradients_[i].data(), wanted.data(), wanted.size()) == 0);
      weights_[i] += static_cast<float>(gradient(at_.step, i, 0, 0, 1));
    }
    require(sgang_step_commit(run_, batch, 0, 0) == SGANG_OK);
    gradients_.clear();
    come_to("after-update");
    if ((at_.step + 1) % plan_.steps_in_epoch == 0) come_to("between-epochs");
  }

  Plan plan_ = read_plan();
  int member_ = own_member();
  std::vector<float> weights_;
  std::vector<std::vector<char>> gradients_;
  sgang_group* group_ = nullptr;
  sgang_run* run_ = nullptr;
  sgang_sum* sum_ = nullptr;
  sgang_progress at_{};
};

}  // namespace

int main() {
  try {
    Rank().train();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
