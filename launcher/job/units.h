#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace sgang::spec {

using Seconds = std::chrono::seconds;
enum class Mebibytes : uint64_t {};

// A finite number as people type it: 12, +1.5, 1e-3, 10_000.
std::optional<double> parse_real(std::string_view text);
// Whether the text starts with a number whose point could be a thousands separator, as in 10.000
// or 1.500M. The parsers for counts, memory and times refuse such numbers. False for an eighth, as
// in 1.125G, and where the larger reading is more memory than any node has.
bool may_mark_thousands(std::string_view text);
// A real number, if it is whole and not negative.
std::optional<uint64_t> parse_whole(std::string_view text);

// 4Gi, 4G, 4 GB, 4096M, 1.5g. As in Slurm, all are powers of 1024. A unit is required.
std::optional<Mebibytes> parse_memory(std::string_view text);
std::string format_memory(Mebibytes memory);

// With units (90m, 1h30m, 1.5 hours), or as Slurm writes it (1:30:00, 2-12). Not a bare number.
std::optional<Seconds> parse_duration(std::string_view text);
// "1h30m"
std::string format_duration(Seconds duration);
// "01:30:00", "2-12:00:00"
std::string format_slurm_time(Seconds duration);

}  // namespace sgang::spec
