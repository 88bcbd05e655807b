// The names of the fields of a schedule and a target, in files and in printed IR. They are stored
// data: see runtime/storage/Schema.h before changing one.
#pragma once

#include "ir/kernel/Schedule.h"

#include <array>
#include <string_view>
#include <tuple>

namespace attnc::schema {

template <typename Struct, typename Member> struct Field {
  std::string_view key;
  Member Struct::* member;
};

/// Fails to compile unless `fields` lists every member in declaration order, so that a new member
/// cannot be left out of cache keys and files.
template <typename Struct, typename... Members>
consteval auto listFields(Field<Struct, Members>... fields) {
  static_assert(requires(Members... values) { Struct{values...}; }, "the fields are out of order");
  static_assert(!requires(Members... values) { Struct{values..., {}}; }, "a field is missing");
  return std::tuple(fields...);
}

template <typename Enum> using Name = std::pair<Enum, std::string_view>;

template <typename Struct> inline constexpr auto kFields = nullptr;
template <typename Enum> inline constexpr auto kNames = nullptr;

// clang-format off

template <> inline constexpr auto kNames<MmaKind> = std::to_array<Name<MmaKind>>({
    {MmaKind::Vector, "vector"}, {MmaKind::MmaSync, "mma_sync"}, {MmaKind::Wgmma, "wgmma"}});

template <> inline constexpr auto kNames<DqReduction> = std::to_array<Name<DqReduction>>({
    {DqReduction::Atomic, "atomic"}, {DqReduction::Serial, "serial"},
    {DqReduction::Separate, "separate"}});

template <> inline constexpr auto kFields<Schedule> = listFields(
    Field{"mma_kind", &Schedule::mmaKind},
    Field{"block_m", &Schedule::blockM},
    Field{"block_n", &Schedule::blockN},
    Field{"head_dim_alignment", &Schedule::headDimAlignment},
    Field{"consumer_warp_count", &Schedule::consumerWarpCount},
    Field{"pipeline_stage_count", &Schedule::pipelineStageCount},
    Field{"stationary_operand_stage_count", &Schedule::stationaryOperandStageCount},
    Field{"overlap_softmax_with_mma", &Schedule::overlapSoftmaxWithMma},
    Field{"dq_reduction", &Schedule::dqReduction},
    Field{"fuse_dk_dv", &Schedule::fuseDkDv},
    Field{"promote_accumulator", &Schedule::promoteAccumulator},
    Field{"head_dim_tile_size", &Schedule::headDimTileSize},
    Field{"build_block_mask", &Schedule::buildBlockMask},
    Field{"preserve_tile_order", &Schedule::preserveTileOrder},
    Field{"split_kv", &Schedule::splitKv});

template <> inline constexpr auto kNames<CpuLevel> = std::to_array<Name<CpuLevel>>({
    {CpuLevel::Portable, "portable"}, {CpuLevel::Avx2, "avx2"}, {CpuLevel::Avx512, "avx512"},
    {CpuLevel::Avx512Bf16, "avx512_bf16"}});

// `deviceSharedBytes` is no part of a target's identity.
template <> inline constexpr auto kFields<Target> = std::tuple(
    Field{"sm", &Target::sm},
    Field{"cpu_level", &Target::cpu});

// clang-format on

} // namespace attnc::schema
