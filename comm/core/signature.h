#pragma once

#include <string>

#include "comm/core/communicator.h"

namespace sgang::comm {

// What the ranks must agree on about an operation, in few enough bits to travel with its data.
enum class Signature : uint64_t {};
inline constexpr int signature_bits = 42;

Signature signature_of(const Operation& operation);
// "allreduce (sum) of 100 float32"
std::string describe(Signature signature);
std::string_view name_of(Verb verb);

// Throws Error for an operation that no back end could take.
void require_valid(const Operation& operation, int size);
// For tickets that count from 1.
void require_issued(Ticket ticket, uint64_t issued);

}  // namespace sgang::comm
