// Version 1 omits every field that has its default value. The version 1 keys and defaults below
// describe files that users have, so they are frozen and must not refer to any in-memory type.
// When the current format gains a field, add the value that it has for a version 1 file.
#include "runtime/storage/FormatV1.h"

#include "runtime/storage/FormatSupport.h"
#include "support/Errors.h"
#include "support/StringUtils.h"

#include <algorithm>
#include <map>
#include <vector>

namespace attnc::v1 {
namespace {

using Upgrade = Json (*)(const Json&);

struct Field {
  std::string_view oldKey;
  std::string_view newKey;
  Json defaultValue;         ///< Null for an optional field.
  Upgrade upgrade = nullptr; ///< Applied to a value that is not null.
};

using Fields = std::vector<Field>;

void checkType(std::string_view name, const Json& value, std::string_view expectedType) {
  if (value.type_name() != expectedType)
    fail<InputError>(name, " is ", formatJsonExcerpt(value), "; expected a JSON ", expectedType);
}

Json upgradeObject(std::string_view name, const Json& object, const Fields& fields) {
  checkType(name, object, "object");
  for (const auto& item : object.items())
    if (!std::ranges::count(fields, toLowerCase(item.key()), &Field::oldKey))
      fail<InputError>(name, " has the unknown key \"", excerpt(item.key()), "\"");
  Json upgraded = Json::object();
  // An ordered object copies its members, with their subtrees, whenever it grows.
  upgraded.get_ref<Json::object_t&>().reserve(fields.size());
  for (const auto& [oldKey, newKey, defaultValue, upgrade] : fields) {
    const Json* stored = findMember(object, oldKey);
    const Json& value = stored ? *stored : defaultValue;
    if (!defaultValue.is_null()) checkType(oldKey, value, defaultValue.type_name());
    upgraded[newKey] = upgrade && !value.is_null() ? upgrade(value) : value;
  }
  return upgraded;
}

template <Upgrade UpgradeElement> Json upgradeArray(const Json& array) {
  Json upgraded = Json::array();
  for (const Json& element : array) upgraded.push_back(UpgradeElement(element));
  return upgraded;
}

//===--- Kernel keys ---===//

/// The canonical text has one instruction per value, such as "3=real mul 1 2;".
Json upgradeExpression(const Json& text) {
  const std::string& stored = text.get_ref<const std::string&>();
  return stored.empty() ? Json() : Json(replaceAll(toLowerCase(stored), "=real ", "=float "));
}

Json upgradeTarget(const Json& target) {
  static const Fields fields{{"sm", "sm", 0}, {"cpu", "cpu_level", "portable"}};
  return upgradeObject("target", target, fields);
}

Json upgradeMask(const Json& mask) {
  static const Fields fields{{"element", "dtype", "bool"},
                             {"layout", "layout", "strided"},
                             {"per_query", "per_query", true}};
  return upgradeObject("mask", mask, fields);
}

Json upgradeMaskGradient(const Json& gradient) {
  static const Fields fields{{"batch", "batch", true},
                             {"heads", "heads", true},
                             {"queries", "queries", true},
                             {"keys", "keys", true}};
  return upgradeObject("d_mask", gradient, fields);
}

Json upgradeBackward(const Json& backward) {
  static const Fields fields{{"d_out", "d_out_layout", "aligned"},
                             {"d_q", "d_q_layout", nullptr},
                             {"d_k", "d_k_layout", nullptr},
                             {"d_v", "d_v_layout", nullptr},
                             {"d_mask", "d_mask_axes", nullptr, upgradeMaskGradient},
                             {"deterministic", "deterministic", false},
                             {"d_sinks", "has_d_sinks", false}};
  return upgradeObject("backward", backward, fields);
}

Json upgradeTangents(const Json& tangents) {
  static const Fields fields{{"q", "q_layout", nullptr},    {"k", "k_layout", nullptr},
                             {"v", "v_layout", nullptr},    {"mask", "has_mask", false},
                             {"sinks", "has_sinks", false}, {"out", "out_layout", "aligned"}};
  return upgradeObject("tangents", tangents, fields);
}

Json upgradeCapturedTensor(const Json& tensor) {
  static const Fields fields{
      {"element", "dtype", "f32"}, {"rank", "rank", 0}, {"derivative", "has_derivative", false}};
  return upgradeObject("an element of tables", tensor, fields);
}

Json upgradeRagged(const Json& ragged) {
  static const Fields fields{{"query_offsets", "has_q_offsets", false},
                             {"key_offsets", "has_kv_offsets", false},
                             {"key_lengths", "has_kv_lens", false},
                             {"page_size", "page_size", 0},
                             {"bottom_right", "align_bottom_right", false}};
  return upgradeObject("ragged", ragged, fields);
}

Json upgradeVariant(const Json& variant) {
  static const Fields fields{
      {"element", "dtype", "f32"},
      {"head_dim", "head_dim", 0},
      {"value_dim", "v_head_dim", 0},
      {"band_low", "has_left_window_bound", false},
      {"band_high", "has_right_window_bound", false},
      {"mask", "mask", nullptr, upgradeMask},
      {"q", "q_layout", "aligned"},
      {"k", "k_layout", "aligned"},
      {"v", "v_layout", "aligned"},
      {"out", "out_layout", "aligned"},
      {"dropout", "dropout", "none"},
      {"statistics", "has_statistics", false},
      {"lse", "has_lse", false},
      {"backward", "backward", nullptr, upgradeBackward},
      {"long_sums", "needs_accumulator_promotion", false},
      {"softcap", "has_softcap", false},
      {"sinks", "sinks_dtype", nullptr},
      {"score", "score", "", upgradeExpression},
      {"keep", "keep", "", upgradeExpression},
      {"tables", "captured_tensors", Json::array(), upgradeArray<upgradeCapturedTensor>},
      {"ragged", "ragged", nullptr, upgradeRagged},
      {"folded", "pack_gqa", false},
      {"batch_invariant", "batch_invariant", false},
      {"tangents", "tangents", nullptr, upgradeTangents}};
  return upgradeObject("variant", variant, fields);
}

Json upgradeSchedule(const Json& schedule) {
  static const Fields fields{{"engine", "mma_kind", "vector"},
                             {"rows", "block_m", 64},
                             {"columns", "block_n", 64},
                             {"granule", "head_dim_alignment", 1},
                             {"warps", "consumer_warp_count", 0},
                             {"stages", "pipeline_stage_count", 2},
                             {"outer_stages", "stationary_operand_stage_count", 1},
                             {"overlap", "overlap_softmax_with_mma", true},
                             {"accumulation", "dq_reduction", "separate"},
                             {"share_sweeps", "fuse_dk_dv", true},
                             {"add_outside", "promote_accumulator", false},
                             {"width", "head_dim_tile_size", 0},
                             {"survey", "build_block_mask", false},
                             {"in_order", "preserve_tile_order", false},
                             {"split_keys", "split_kv", false}};
  return upgradeObject("schedule", schedule, fields);
}

Json upgradeProblemSize(const Json& shape) {
  static const Fields fields{{"heads", "total_kv_heads", 1},
                             {"members", "query_heads_per_kv_head", 1},
                             {"queries", "q_len", 1},
                             {"keys", "kv_len", 1}};
  return upgradeObject("shape", shape, fields);
}

//===--- Launch plans ---===//

/// A name such as "top.b" is a tensor's name and an axis, so only its prefix changes.
Json upgradeParameterName(const Json& name) {
  static const std::map<std::string, std::string> renamed{
      {"top", "row_max"},
      {"log_total", "log2_row_sum"},
      {"band", "window"},
      {"fold.queries", "pack_gqa.q_len"},
      {"fold.members", "pack_gqa.query_heads_per_kv_head"},
      {"units", "processor_count"}};
  checkType("an element of parameters", name, "string");
  const std::string& stored = name.get_ref<const std::string&>();
  for (const auto& [oldName, newName] : renamed)
    if (stored == oldName || stored.starts_with(oldName + "."))
      return newName + stored.substr(oldName.size());
  return name;
}

Json upgradeLaunchExpression(const Json& expression) {
  static const Fields fields{
      {"op", "op", "constant"},
      {"value", "value", 0},
      {"operands", "operands", Json::array(), upgradeArray<upgradeLaunchExpression>}};
  return upgradeObject("a launch expression", expression, fields);
}

Json upgradeTensorMap(const Json& map) {
  static const Fields fields{
      {"element_bytes", "element_bytes", 0},
      {"swizzle_bytes", "swizzle_bytes", 0},
      {"extents", "extents", Json::array(), upgradeArray<upgradeLaunchExpression>},
      {"stride_bytes", "stride_bytes", Json::array(), upgradeArray<upgradeLaunchExpression>},
      {"box", "box", Json::array()}};
  return upgradeObject("map", map, fields);
}

Json upgradeArgument(const Json& argument) {
  static const Fields fields{{"kind", "kind", "i64"},
                             {"value", "value", Json::object(), upgradeLaunchExpression},
                             {"map", "tensor_map", Json::object(), upgradeTensorMap}};
  return upgradeObject("an element of arguments", argument, fields);
}

Json upgradeKernel(const Json& kernel) {
  static const Fields fields{
      {"name", "name", ""},
      {"arguments", "arguments", Json::array(), upgradeArray<upgradeArgument>},
      {"blocks", "block_count", Json::object(), upgradeLaunchExpression},
      {"threads", "thread_count", 1},
      {"scratch_bytes", "scratch_bytes", 0}};
  return upgradeObject("an element of kernels", kernel, fields);
}

} // namespace

Json upgradeRecord(const Json& record) {
  return {{"device", getMember(record, "device")},
          {"processor_count", getMember(record, "units")},
          {"nvrtc", getMember(record, "nvrtc")},
          {"target", upgradeTarget(getMember(record, "target"))},
          {"variant", upgradeVariant(getMember(record, "variant"))},
          {"problem_size", upgradeProblemSize(getMember(record, "shape"))},
          {"schedule", upgradeSchedule(getMember(record, "schedule"))}};
}

Json upgradeKernelKey(const Json& key) {
  static const Fields fields{{"variant", "variant", Json::object(), upgradeVariant},
                             {"schedule", "schedule", Json::object(), upgradeSchedule},
                             {"target", "target", Json::object(), upgradeTarget}};
  return {{"key", upgradeObject("key", key, fields)},
          {"abi_version", 1},
          {"numerics_version", 1},
          {"compiler_revision", 1}};
}

Json upgradeArtifact(const Json& artifact) {
  static const Fields fields{
      {"target", "target", Json::object(), upgradeTarget},
      {"parameters", "parameters", Json::array(), upgradeArray<upgradeParameterName>},
      {"kernels", "kernels", Json::array(), upgradeArray<upgradeKernel>},
      {"binary", "binary", ""},
      {"ptx", "ptx", ""},
      {"tool_version", "nvrtc_version", ""},
      {"workspace_bytes", "workspace_bytes", Json::object(), upgradeLaunchExpression}};
  return upgradeObject("the artifact", artifact, fields);
}

} // namespace attnc::v1
