#pragma once

#include <array>

#include "base/memory.h"
#include "comm/ucx/exchange.h"
#include "comm/ucx/links.h"

namespace sgang::comm::ucx {

// One operation on its way through its rounds. It can be used again for another.
class Transfers {
 public:
  explicit Transfers(Links& links) : links_(links) {}
  Transfers(const Transfers&) = delete;
  Transfers& operator=(const Transfers&) = delete;
  ~Transfers();

  // With no rounds, it is an Exchange.
  void reset(const Operation& operation, std::shared_ptr<const std::vector<Round>> rounds);
  // True if anything moved.
  bool advance();

  bool finished() const { return rounds_ ? ended_ == rounds_->size() : exchange_->finished(); }
  const Operation& operation() const { return operation_; }
  Signature signature() const { return signature_; }
  const std::optional<Mismatch>& mismatch() const {
    return rounds_ ? mismatch_ : exchange_->mismatch();
  }
  // The peers that it waits for, each with the error that its transfer has met, or null.
  std::vector<std::pair<int, const char*>> awaited() const;

 private:
  // One direction of a round that has begun.
  struct Flow {
    bool done = true;
    size_t bytes = 0;  // moved through shared memory
    Request request;
  };
  struct Flight {
    Flow out;
    Flow in;
    Floats scratch;
  };

  std::span<char> memory_of(const Transfer& transfer) const;
  void begin(const Round& round, Flight& flight);
  bool send(const Round& round, Flight& flight);
  bool receive(const Round& round, Flight& flight);
  bool receive_from_network(const Round& round, Flight& flight);

  Links& links_;
  Operation operation_;
  Signature signature_{};
  Lane lane_ = Lane::collective;
  size_t width_ = 1;
  std::shared_ptr<const std::vector<Round>> rounds_;
  size_t begun_ = 0;
  size_t ended_ = 0;
  std::array<Flight, rounds_at_once> flights_;
  std::optional<Mismatch> mismatch_;
  std::optional<Exchange> exchange_;
};

}  // namespace sgang::comm::ucx
