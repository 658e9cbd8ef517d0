#include "comm/core/relay.h"

namespace sgang::comm {
namespace {

class WrappedEndpoint final : public Endpoint {
 public:
  WrappedEndpoint(std::unique_ptr<Endpoint> inner, Wrapper wrapper)
      : inner_(std::move(inner)), wrapper_(std::move(wrapper)) {}

  std::string address() const override { return inner_->address(); }
  uint64_t host() const override { return inner_->host(); }
  std::unique_ptr<Communicator> connect(Generation generation, MemberId self) override {
    return wrapper_(inner_->connect(std::move(generation), self));
  }

 private:
  std::unique_ptr<Endpoint> inner_;
  Wrapper wrapper_;
};

class WrappedBackend final : public Backend {
 public:
  WrappedBackend(std::unique_ptr<Backend> inner, Wrapper wrapper)
      : inner_(std::move(inner)), wrapper_(std::move(wrapper)) {}

  std::unique_ptr<Endpoint> open() override {
    return std::make_unique<WrappedEndpoint>(inner_->open(), wrapper_);
  }

 private:
  std::unique_ptr<Backend> inner_;
  Wrapper wrapper_;
};

}  // namespace

std::unique_ptr<Backend> wrap_backend(std::unique_ptr<Backend> inner, Wrapper wrapper) {
  return std::make_unique<WrappedBackend>(std::move(inner), std::move(wrapper));
}

}  // namespace sgang::comm
