#include "runtime/storage/FormatKernelKey.h"

#include "ir/spec/Spec.h"
#include "runtime/device/DeviceQuery.h"
#include "runtime/storage/Serialize.h"
#include "support/StringUtils.h"

namespace attnc {
namespace {

/// Removes what `fields` has in common with `defaults`, and the false and null members of the rest.
Json removeDefaults(const Json& fields, const Json& defaults) {
  if (fields.is_array()) {
    Json elements = Json::array();
    for (const Json& element : fields) elements.push_back(removeDefaults(element, {}));
    return elements;
  }
  if (!fields.is_object()) return fields;
  Json remaining = Json::object();
  for (const auto& [key, value] : fields.items())
    if (defaults.contains(key) ? value != defaults[key] : !value.is_null() && value != false)
      remaining[key] = removeDefaults(value, {});
  return remaining;
}

template <typename Struct> Json getNonDefaultFields(const Struct& value) {
  static const Json& defaults = *new Json(toJson(Struct{}));
  return removeDefaults(toJson(value), defaults);
}

/// Formats each of `fields` that is not in `skipped` as "name", "no name" or "name value".
std::string formatRemainingFields(const Json& fields,
                                  std::initializer_list<std::string_view> skipped) {
  std::string text;
  for (const auto& [name, value] : fields.items()) {
    if (std::ranges::count(skipped, name)) continue;
    std::string valueText = value.is_string() ? value.get<std::string>() : value.dump();
    std::erase(valueText, '"');
    text += concat(", ", value == false ? "no " : "", name);
    if (!value.is_boolean()) text += " " + excerpt(valueText, /*limit=*/80);
  }
  return text;
}

} // namespace

std::string getKernelKindName(const Variant& variant) {
  if (variant.tangents) return "forward-mode derivative";
  return variant.backward ? "backward" : variant.statistics ? "training forward" : "forward";
}

std::string describe(const Schedule& schedule) {
  const Json fields = getNonDefaultFields(schedule);
  const bool isWgmma = schedule.mmaKind == MmaKind::Wgmma;
  return concat(
      schedule.blockM, "x", schedule.blockN,
      schedule.consumerWarpCount ? concat(", ", schedule.consumerWarpCount, " warps") : "",
      isWgmma ? concat(", stages ", schedule.pipelineStageCount, "+",
                       schedule.stationaryOperandStageCount)
              : "",
      fields.contains("dq_reduction") ? ", " + fields["dq_reduction"].get<std::string>() : "",
      formatRemainingFields(fields, {"mma_kind", "block_m", "block_n", "head_dim_alignment",
                                     "consumer_warp_count", "pipeline_stage_count",
                                     "stationary_operand_stage_count", "dq_reduction"}));
}

std::string describe(const KernelKey& key) {
  const Variant& variant = key.variant;
  Json fields = getNonDefaultFields(variant);
  // Omit the common case: "contiguous" is the best layout class that a CPU target distinguishes.
  for (const char* name : {"q_layout", "k_layout", "v_layout", "out_layout"})
    if (!key.target.isCuda() && fields.value(name, "") == "contiguous") fields.erase(name);
  return concat(nameOf(key.target), " ", nameOf(variant.element), " ", getKernelKindName(variant),
                ", head dims ", variant.headDim, "/", variant.valueDim,
                formatRemainingFields(
                    fields, {"dtype", "head_dim", "v_head_dim", "has_statistics", "backward"}),
                "; ", describe(key.schedule));
}

Spec completeSpec(Spec spec, const Variant& variant) {
  for (const Dtype dtype : {Dtype::F16, Dtype::BF16, Dtype::F32, Dtype::F64})
    if (elementOf(dtype) == variant.element) spec.dtype = dtype;
  spec.headDim = variant.headDim;
  spec.vHeadDim = variant.valueDim;
  if (variant.mask)
    spec.mask = variant.mask->element == DataType::Bool ? MaskKind::Bool : MaskKind::Additive;
  if (const auto& ragged = variant.ragged) {
    for (const auto& [name, isPresent] : {std::pair("q_offsets", ragged->queryOffsets),
                                          {"kv_offsets", ragged->keyOffsets},
                                          {"kv_lens", ragged->keyLengths},
                                          {"page_table", ragged->pageSize != 0}})
      if (isPresent) spec.tensors[name] = TensorType::I32;
    if (ragged->pageSize) spec.pageSize = ragged->pageSize;
  }
  return spec;
}

} // namespace attnc
