// The stored name of every field and enumerator in the current format. Those of schedules and
// targets are in ScheduleSchema.h.
//
// Members can be renamed and defaults changed freely. A released stored name cannot change, nor can
// a field be added, without a new format version and an upgrade step like FormatV1.cpp.
#pragma once

#include "ir/kernel/Artifact.h"
#include "ir/kernel/ScheduleSchema.h"
#include "runtime/call/CallPlan.h"

#include <array>
#include <string_view>
#include <tuple>

namespace attnc::schema {

// clang-format off

//===--- Variants ---===//

template <> inline constexpr auto kNames<DataType> = std::to_array<Name<DataType>>({
    {DataType::Bool, "bool"}, {DataType::F16, "f16"}, {DataType::BF16, "bf16"}, {DataType::F32, "f32"},
    {DataType::F64, "f64"}, {DataType::I32, "i32"}, {DataType::I64, "i64"}});

template <> inline constexpr auto kNames<LayoutClass> = std::to_array<Name<LayoutClass>>({
    {LayoutClass::Strided, "strided"}, {LayoutClass::Contiguous, "contiguous"},
    {LayoutClass::Aligned, "aligned"}});

template <> inline constexpr auto kNames<Dropout> = std::to_array<Name<Dropout>>({
    {Dropout::None, "none"}, {Dropout::Immediate, "immediate"}, {Dropout::InMemory, "in_memory"}});

template <> inline constexpr auto kFields<MaskOperand> = listFields(
    Field{"dtype", &MaskOperand::element},
    Field{"layout", &MaskOperand::layout},
    Field{"per_query", &MaskOperand::perQuery});

template <> inline constexpr auto kFields<MaskGradient> = listFields(
    Field{"batch", &MaskGradient::batch},
    Field{"heads", &MaskGradient::heads},
    Field{"queries", &MaskGradient::queries},
    Field{"keys", &MaskGradient::keys});

template <> inline constexpr auto kFields<Backward> = listFields(
    Field{"d_out_layout", &Backward::dOut},
    Field{"d_q_layout", &Backward::dQ},
    Field{"d_k_layout", &Backward::dK},
    Field{"d_v_layout", &Backward::dV},
    Field{"d_mask_axes", &Backward::dMask},
    Field{"deterministic", &Backward::deterministic},
    Field{"has_d_sinks", &Backward::dSinks});

template <> inline constexpr auto kFields<Tangents> = listFields(
    Field{"q_layout", &Tangents::q},
    Field{"k_layout", &Tangents::k},
    Field{"v_layout", &Tangents::v},
    Field{"has_mask", &Tangents::mask},
    Field{"has_sinks", &Tangents::sinks},
    Field{"out_layout", &Tangents::out});

template <> inline constexpr auto kFields<Table> = listFields(
    Field{"dtype", &Table::element},
    Field{"rank", &Table::rank},
    Field{"has_derivative", &Table::derivative});

template <> inline constexpr auto kFields<Ragged> = listFields(
    Field{"has_q_offsets", &Ragged::queryOffsets},
    Field{"has_kv_offsets", &Ragged::keyOffsets},
    Field{"has_kv_lens", &Ragged::keyLengths},
    Field{"page_size", &Ragged::pageSize},
    Field{"align_bottom_right", &Ragged::bottomRight});

template <> inline constexpr auto kFields<Variant> = listFields(
    Field{"dtype", &Variant::element},
    Field{"head_dim", &Variant::headDim},
    Field{"v_head_dim", &Variant::valueDim},
    Field{"has_left_window_bound", &Variant::hasLeftWindowBound},
    Field{"has_right_window_bound", &Variant::hasRightWindowBound},
    Field{"mask", &Variant::mask},
    Field{"q_layout", &Variant::q},
    Field{"k_layout", &Variant::k},
    Field{"v_layout", &Variant::v},
    Field{"out_layout", &Variant::out},
    Field{"dropout", &Variant::dropout},
    Field{"has_statistics", &Variant::statistics},
    Field{"has_lse", &Variant::lse},
    Field{"backward", &Variant::backward},
    Field{"needs_accumulator_promotion", &Variant::needsAccumulatorPromotion},
    Field{"has_softcap", &Variant::softcap},
    Field{"sinks_dtype", &Variant::sinks},
    Field{"score", &Variant::score},
    Field{"keep", &Variant::keep},
    Field{"captured_tensors", &Variant::tables},
    Field{"ragged", &Variant::ragged},
    Field{"pack_gqa", &Variant::packGqa},
    Field{"batch_invariant", &Variant::batchInvariant},
    Field{"tangents", &Variant::tangents});

/// The floating-point type in an expression's canonical text: in the compiler, and as stored.
inline constexpr std::pair<std::string_view, std::string_view> kFloatTypeName{"=real ", "=float "};

//===--- Problem sizes and kernel keys ---===//

template <> inline constexpr auto kFields<Shape> = listFields(
    Field{"total_kv_heads", &Shape::heads},
    Field{"query_heads_per_kv_head", &Shape::members},
    Field{"q_len", &Shape::queries},
    Field{"kv_len", &Shape::keys});

template <> inline constexpr auto kFields<KernelKey> = listFields(
    Field{"variant", &KernelKey::variant},
    Field{"schedule", &KernelKey::schedule},
    Field{"target", &KernelKey::target});

//===--- Artifacts ---===//

template <> inline constexpr auto kNames<LaunchExpression::Op> = std::to_array<Name<LaunchExpression::Op>>({
    {LaunchExpression::Op::Constant, "constant"}, {LaunchExpression::Op::Parameter, "parameter"},
    {LaunchExpression::Op::Add, "add"}, {LaunchExpression::Op::Subtract, "subtract"},
    {LaunchExpression::Op::Multiply, "multiply"}, {LaunchExpression::Op::Divide, "divide"},
    {LaunchExpression::Op::Min, "min"}, {LaunchExpression::Op::Max, "max"}});

template <> inline constexpr auto kNames<Argument::Kind> = std::to_array<Name<Argument::Kind>>({
    {Argument::Kind::I32, "i32"}, {Argument::Kind::I64, "i64"}, {Argument::Kind::F32, "f32"},
    {Argument::Kind::F64, "f64"}, {Argument::Kind::TensorMap, "tensor_map"}});

template <> inline constexpr auto kFields<LaunchExpression> = listFields(
    Field{"op", &LaunchExpression::op},
    Field{"value", &LaunchExpression::value},
    Field{"operands", &LaunchExpression::operands});

template <> inline constexpr auto kFields<TensorMap> = listFields(
    Field{"element_bytes", &TensorMap::elementBytes},
    Field{"swizzle_bytes", &TensorMap::swizzleBytes},
    Field{"extents", &TensorMap::extents},
    Field{"stride_bytes", &TensorMap::strideBytes},
    Field{"box", &TensorMap::box});

template <> inline constexpr auto kFields<Argument> = listFields(
    Field{"kind", &Argument::kind},
    Field{"value", &Argument::value},
    Field{"tensor_map", &Argument::map});

template <> inline constexpr auto kFields<Kernel> = listFields(
    Field{"name", &Kernel::name},
    Field{"arguments", &Kernel::arguments},
    Field{"block_count", &Kernel::blocks},
    Field{"thread_count", &Kernel::threads},
    Field{"scratch_bytes", &Kernel::scratchBytes});

template <> inline constexpr auto kFields<Artifact> = listFields(
    Field{"target", &Artifact::target},
    Field{"parameters", &Artifact::parameters},
    Field{"kernels", &Artifact::kernels},
    Field{"binary", &Artifact::binary},
    Field{"ptx", &Artifact::ptx},
    Field{"nvrtc_version", &Artifact::toolVersion},
    Field{"workspace_bytes", &Artifact::workspaceBytes});

struct ParameterName {
  std::string_view inCompiler, stored;
};

/// Launch parameters whose stored name differs from the compiler's. A suffix such as ".b" is kept.
inline constexpr auto kParameterNames = std::to_array<ParameterName>({
    {"top", "row_max"},
    {"log_total", "log2_row_sum"},
    {"band", "window"},
    {"fold.queries", "pack_gqa.q_len"},
    {"fold.members", "pack_gqa.query_heads_per_kv_head"},
    {"units", "processor_count"}});

// clang-format on

} // namespace attnc::schema
