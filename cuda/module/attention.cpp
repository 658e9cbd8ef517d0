// Fused attention as cuDNN's graphs. Its own dropout would depend on a sample's place in the batch,
// so it is given our mask.

#include <cudnn_frontend.h>

#include <cmath>

#include "cuda/module/libraries.h"

namespace sgang::cuda {
namespace {

namespace fe = cudnn_frontend;
using Graph = fe::graph::Graph;
using Tensor = std::shared_ptr<fe::graph::Tensor_attributes>;
using Sizes = std::vector<int64_t>;

enum Name : uint8_t {
  queries = 1,
  keys,
  values,
  context,
  statistics,
  query_lengths,
  key_lengths,
  kept,
  gain,
  inverse_gain,
  dcontext,
  dqueries,
  dkeys,
  dvalues
};

struct Problem {
  AttentionShape shape;
  size_t samples;
  bool drops;
  bool backward;

  std::array<size_t, 7> key() const {
    return {static_cast<size_t>(shape.type),
            shape.heads,
            shape.sequence,
            shape.depth,
            samples,
            drops,
            backward};
  }
};

std::shared_ptr<Graph> describe(const Problem& problem) {
  const auto samples = static_cast<int64_t>(problem.samples);
  const auto heads = static_cast<int64_t>(problem.shape.heads);
  const auto sequence = static_cast<int64_t>(problem.shape.sequence);
  const auto depth = static_cast<int64_t>(problem.shape.depth);
  const auto padded = static_cast<int64_t>(problem.shape.padded());
  const auto type =
      problem.shape.type == DataType::float16 ? fe::DataType_t::HALF : fe::DataType_t::BFLOAT16;
  auto graph = std::make_shared<Graph>();
  graph->set_io_data_type(type)
      .set_intermediate_data_type(fe::DataType_t::FLOAT)
      .set_compute_data_type(fe::DataType_t::FLOAT);

  const auto input = [&](Name name) {
    return graph->tensor(fe::graph::Tensor_attributes().set_uid(name).set_data_type(type));
  };
  const auto output = [](const Tensor& tensor, Name name) {
    tensor->set_output(true).set_uid(name);
    return tensor;
  };
  const auto laid = [](const Tensor& tensor, const Sizes& sizes, const Sizes& steps) {
    tensor->set_dim(sizes).set_stride(steps);
    return tensor;
  };
  // One of `side_by_side` matrices with a row for each token.
  const auto by_token = [&](const Tensor& tensor, int64_t side_by_side) {
    const int64_t row = side_by_side * heads * depth;
    return laid(tensor, {samples, heads, sequence, depth}, {sequence * row, depth, row, 1});
  };
  const auto by_query = [&](const Tensor& tensor) {
    tensor->set_data_type(fe::DataType_t::FLOAT);
    return laid(tensor, {samples, heads, sequence, 1}, {heads * sequence, sequence, 1, 1});
  };
  const auto list = [&](Name name, int64_t count, fe::DataType_t of) {
    Tensor tensor = laid(input(name), {count, 1, 1, 1}, {1, 1, 1, 1});
    tensor->set_data_type(of).set_is_pass_by_value(of == fe::DataType_t::FLOAT);
    return tensor;
  };
  const auto scalar = [&](Name name) { return list(name, 1, fe::DataType_t::FLOAT); };
  const auto mask = [&] {
    return laid(input(kept), {samples, heads, sequence, sequence},
                {heads * sequence * padded, sequence * padded, padded, 1});
  };
  const auto common = [&](auto attributes) {
    attributes.set_attn_scale(1 / std::sqrt(static_cast<float>(depth)))
        .set_padding_mask(true)
        .set_seq_len_q(list(query_lengths, samples, fe::DataType_t::INT32))
        .set_seq_len_kv(list(key_lengths, samples, fe::DataType_t::INT32));
    return attributes;
  };

  const Tensor q = by_token(input(queries), 3);
  const Tensor k = by_token(input(keys), 3);
  const Tensor v = by_token(input(values), 3);
  if (problem.backward) {
    auto attributes = common(fe::graph::SDPA_backward_attributes());
    attributes.set_deterministic_algorithm(true);
    if (problem.drops) attributes.set_dropout(mask(), scalar(gain), scalar(inverse_gain));
    const auto [dq, dk, dv] =
        graph->sdpa_backward(q, k, v, by_token(input(context), 1), by_token(input(dcontext), 1),
                             by_query(input(statistics)), attributes);
    by_token(output(dq, dqueries), 3);
    by_token(output(dk, dkeys), 3);
    by_token(output(dv, dvalues), 3);
  } else {
    auto attributes = common(fe::graph::SDPA_attributes());
    attributes.set_generate_stats(true);
    if (problem.drops) attributes.set_dropout(mask(), scalar(gain));
    const auto [result, logarithms] = graph->sdpa(q, k, v, attributes);
    by_token(output(result, context), 1);
    by_query(output(logarithms, statistics));
  }
  return graph;
}

// All but the compilation, which takes a second or two.
fe::error_t choose_engine(Graph& graph, cudnnHandle_t handle) {
  fe::error_t status = graph.validate();
  if (status.is_good()) status = graph.build_operation_graph(handle);
  if (status.is_good()) status = graph.create_execution_plans({fe::HeurMode_t::A});
  if (status.is_bad()) return status;
  return graph.deselect_numeric_notes({fe::NumericalNote_t::NONDETERMINISTIC}).check_support();
}

void require(fe::error_t status, const char* action) {
  if (status.is_bad())
    throw Error(std::string("cuDNN cannot ") + action + ": " + status.get_message());
}

class CudnnAttention final : public Attender {
 public:
  CudnnAttention(Compute& compute, Owned<cudnnHandle_t> handle)
      : handle_(std::move(handle)), workspace_(compute), sequences_(compute) {}

  bool can_attend(const AttentionShape& shape, bool drops) override {
    const auto can = [&](const Problem& problem) {
      const auto [known, added] = possible_.try_emplace(problem.key());
      if (added) known->second = choose_engine(*describe(problem), handle_.get()).is_good();
      return known->second;
    };
    // An evaluation drops nothing.
    return can({shape, 1, drops, true}) && can({shape, 1, drops, false}) &&
           can({shape, 1, false, false});
  }

  void attend(const FusedAttention& attention, const void* dcontext_data,
              void* dprojections) override {
    const AttentionShape& shape = attention.shape;
    const Problem problem{shape, attention.samples, attention.kept != nullptr,
                          dprojections != nullptr};
    std::unordered_map<int64_t, void*> data;
    const auto give = [&](Name name, const void* pointer) {
      data[name] = const_cast<void*>(pointer);
    };
    const auto give_three = [&](Name first, const void* pointer) {
      for (size_t i = 0; i < 3; ++i) {
        give(static_cast<Name>(first + i),
             static_cast<const uint16_t*>(pointer) + i * shape.hidden());
      }
    };
    const float inverse = 1 / attention.gain;
    give_three(queries, attention.projections);
    give(context, attention.context);
    give(statistics, attention.statistics);
    give(query_lengths, whole_sequences(attention));
    give(key_lengths, attention.lengths);
    if (problem.drops) {
      give(kept, attention.kept);
      give(gain, &attention.gain);
      if (problem.backward) give(inverse_gain, &inverse);
    }
    if (problem.backward) {
      give(dcontext, dcontext_data);
      give_three(dqueries, dprojections);
    }
    const Graph& graph = compiled(problem);
    int64_t bytes = 0;
    require(graph.get_workspace_size(bytes), "size attention's workspace");
    require(graph.execute(handle_.get(), data, workspace_.reserve(bytes)), "attend");
  }

 private:
  const Graph& compiled(const Problem& problem) {
    if (const auto known = graphs_.find(problem.key()); known != graphs_.end())
      return *known->second;
    const std::shared_ptr<Graph> graph = describe(problem);
    require(choose_engine(*graph, handle_.get()), "plan attention");
    require(graph->build_plans(), "compile attention");
    return *(graphs_[problem.key()] = graph);
  }

  // The padding's queries attend too, as on the host, so that every result is written.
  const int32_t* whole_sequences(const FusedAttention& attention) {
    const auto sequence = static_cast<int32_t>(attention.shape.sequence);
    if (sequences_.size() < attention.samples || sequence != sequence_) {
      sequence_ = sequence;
      sequences_.upload(std::vector(std::max(attention.samples, sequences_.size()), sequence));
    }
    return sequences_.data();
  }

  Owned<cudnnHandle_t> handle_;
  Array<char> workspace_;
  Array<int32_t> sequences_;
  int32_t sequence_ = 0;
  std::map<std::array<size_t, 7>, bool> possible_;
  std::map<std::array<size_t, 7>, std::shared_ptr<Graph>> graphs_;
};

}  // namespace

std::unique_ptr<Attender> make_attender(Compute& compute, const Owned<cudnnHandle_t>& handle) {
  return std::make_unique<CudnnAttention>(compute, handle);
}

}  // namespace sgang::cuda
