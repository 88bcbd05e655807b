// The launch parameters of a call. ir/kernel/Variant.h documents their names.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string_view>

namespace attnc {

// clang-format off
#define ATTNC_CAPTURED(N)                                                                          \
    "tensor" #N, "d_tensor" #N, "t_tensor" #N, "tensor" #N ".count",                               \
    "tensor" #N ".size0", "tensor" #N ".stride0", "tensor" #N ".size1", "tensor" #N ".stride1",    \
    "tensor" #N ".size2", "tensor" #N ".stride2", "tensor" #N ".size3", "tensor" #N ".stride3"

inline constexpr auto kLaunchParameterNames = std::to_array<std::string_view>({
    "size.b", "size.g", "size.r", "size.i", "size.j",
    "q",         "q.b",         "q.g",         "q.r",         "q.i",         "q.d",
    "k",         "k.b",         "k.g",                        "k.j",         "k.d",
    "v",         "v.b",         "v.g",                        "v.j",         "v.e",
    "mask",      "mask.b",      "mask.g",      "mask.r",      "mask.i",      "mask.j",
    "out",       "out.b",       "out.g",       "out.r",       "out.i",       "out.e",
    "scale", "band.low", "band.high", "softcap", "diagonal", "fold.queries", "fold.members",
    "workspace",
    "dropout.seed", "dropout.offset", "dropout.seed_at", "dropout.offset_at",
    "dropout.threshold", "dropout.scale",
    "top",       "top.b",       "top.g",       "top.r",       "top.i",
    "log_total", "log_total.b", "log_total.g", "log_total.r", "log_total.i",
    "lse",       "lse.b",       "lse.g",       "lse.r",       "lse.i",
    "d_lse",     "d_lse.b",     "d_lse.g",     "d_lse.r",     "d_lse.i",
    "t_lse",     "t_lse.b",     "t_lse.g",     "t_lse.r",     "t_lse.i",
    "d_out",     "d_out.b",     "d_out.g",     "d_out.r",     "d_out.i",     "d_out.e",
    "d_q",       "d_q.b",       "d_q.g",       "d_q.r",       "d_q.i",       "d_q.d",
    "d_k",       "d_k.b",       "d_k.g",                      "d_k.j",       "d_k.d",
    "d_v",       "d_v.b",       "d_v.g",                      "d_v.j",       "d_v.e",
    "d_mask",    "d_mask.b",    "d_mask.g",    "d_mask.r",    "d_mask.i",    "d_mask.j",
    "d_sinks",                  "d_sinks.g",   "d_sinks.r",
    "t_out",     "t_out.b",     "t_out.g",     "t_out.r",     "t_out.i",     "t_out.e",
    "t_q",       "t_q.b",       "t_q.g",       "t_q.r",       "t_q.i",       "t_q.d",
    "t_k",       "t_k.b",       "t_k.g",                      "t_k.j",       "t_k.d",
    "t_v",       "t_v.b",       "t_v.g",                      "t_v.j",       "t_v.e",
    "t_mask",    "t_mask.b",    "t_mask.g",    "t_mask.r",    "t_mask.i",    "t_mask.j",
    "t_sinks",                  "t_sinks.g",   "t_sinks.r",
    "sinks",                    "sinks.g",     "sinks.r",
    "q_offsets", "kv_offsets", "kv_lens", "page_table", "page_table.b", "pages",
    ATTNC_CAPTURED(0),  ATTNC_CAPTURED(1),  ATTNC_CAPTURED(2),  ATTNC_CAPTURED(3),
    ATTNC_CAPTURED(4),  ATTNC_CAPTURED(5),  ATTNC_CAPTURED(6),  ATTNC_CAPTURED(7),
    ATTNC_CAPTURED(8),  ATTNC_CAPTURED(9),  ATTNC_CAPTURED(10), ATTNC_CAPTURED(11),
    ATTNC_CAPTURED(12), ATTNC_CAPTURED(13), ATTNC_CAPTURED(14), ATTNC_CAPTURED(15)});
// clang-format on
#undef ATTNC_CAPTURED

/// Indexed like `kLaunchParameterNames`. Only the parameters of the call's variant are initialized.
using LaunchParameters = std::array<int64_t, kLaunchParameterNames.size()>;

consteval size_t getParameterIndex(std::string_view name) {
  for (size_t index = 0;; ++index)
    if (kLaunchParameterNames.at(index) == name) return index;
}

struct GroupedHeadView;
struct RandomState;

void writeParameters(const GroupedHeadView& view, const RandomState& random,
                     LaunchParameters& parameters);

} // namespace attnc
