#pragma once

#include <oneapi/dnnl/dnnl.hpp>
#include <tuple>
#include <unordered_map>

namespace sgang::engine::onednn {

using Tag = dnnl::memory::format_tag;

inline const dnnl::engine& cpu() {
  static const dnnl::engine engine(dnnl::engine::kind::cpu, 0);
  return engine;
}

inline dnnl::memory::desc describe(std::initializer_list<size_t> shape, Tag tag) {
  return {dnnl::memory::dims(shape.begin(), shape.end()), dnnl::memory::data_type::f32, tag};
}

// oneDNN 3 takes an operation's settings after the engine, and 2 in an object before it.
template <typename Primitive, typename... Settings, typename... Hint>
Primitive::primitive_desc plan(const std::tuple<Settings...>& settings, const Hint&... forward) {
  return std::apply(
      [&](const auto&... each) -> Primitive::primitive_desc {
#if DNNL_VERSION_MAJOR >= 3
        return {cpu(), each..., forward...};
#else
        return {typename Primitive::desc(each...), cpu(), forward...};
#endif
      },
      settings);
}

inline dnnl::matmul::primitive_desc plan_product(const dnnl::memory::desc& a,
                                                 const dnnl::memory::desc& b,
                                                 const dnnl::memory::desc& c,
                                                 const dnnl::primitive_attr& attributes) {
#if DNNL_VERSION_MAJOR >= 3
  return {cpu(), a, b, c, attributes};
#else
  return {dnnl::matmul::desc(a, b, c), attributes, cpu()};
#endif
}

// A primitive with its argument objects, which are made once and pointed at new data each call.
class Call {
 public:
  Call() = default;
  Call(dnnl::primitive primitive,
       std::initializer_list<std::pair<int, dnnl::memory::desc>> arguments)
      : primitive_(std::move(primitive)), stream_(cpu()) {
    for (const auto& [name, layout] : arguments) {
      order_.push_back(arguments_[name] = dnnl::memory(layout, cpu(), DNNL_MEMORY_NONE));
    }
  }

  // The data of each argument, in the order declared.
  void operator()(std::initializer_list<const void*> data) {
    auto argument = order_.begin();
    for (const void* pointer : data) argument++->set_data_handle(const_cast<void*>(pointer));
    primitive_.execute(stream_, arguments_);
    stream_.wait();
  }

 private:
  dnnl::primitive primitive_;
  dnnl::stream stream_;
  std::unordered_map<int, dnnl::memory> arguments_;
  std::vector<dnnl::memory> order_;
};

inline Call reorder(const dnnl::memory::desc& from, const dnnl::memory::desc& to) {
  return {dnnl::reorder(dnnl::reorder::primitive_desc(cpu(), from, cpu(), to)),
          {{DNNL_ARG_FROM, from}, {DNNL_ARG_TO, to}}};
}

}  // namespace sgang::engine::onednn
