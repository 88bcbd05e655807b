#include "runtime/aot/KernelCompatibility.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <utility>

namespace attnc {
namespace {

/// Relaxes a variant field by field into a more general one, and accumulates the estimated
/// slowdown. A field with no relaxation rule must match exactly.
class VariantRelaxation {
public:
  explicit VariantRelaxation(Variant requested) : variant(std::move(requested)) {}

  void relaxFlag(bool& flag, bool compiled, double cost) {
    if (compiled && !std::exchange(flag, true)) slowdown *= cost;
  }

  void relaxLayout(LayoutClass& layout, LayoutClass compiled) {
    if (compiled >= layout) return;
    layout = compiled;
    slowdown *= 1.3;
  }

  void relaxGradient(std::optional<LayoutClass>& gradient, std::optional<LayoutClass> compiled) {
    if (!compiled) return;
    if (!gradient) slowdown *= 1.1;
    gradient = gradient.value_or(LayoutClass::Aligned);
    relaxLayout(*gradient, *compiled);
  }

  Variant variant;
  double slowdown = 1;
};

LaunchExpression makeConstant(int64_t value) { return {.value = value}; }

LaunchExpression makeBinary(LaunchExpression::Op op, LaunchExpression left,
                            LaunchExpression right) {
  return {op, 0, {std::move(left), std::move(right)}};
}

/// Rebinds launch parameters of an artifact to launch expressions instead of the call's values.
class ParameterRebinder {
public:
  explicit ParameterRebinder(Artifact& artifact) : artifact_(artifact) {}

  /// Reserves a tensor with aligned rows of `rowLength` elements along the last of `axes`.
  void reserveAlignedRows(const std::string& tensor, std::string_view axes, int rowLength,
                          DataType element) {
    const int alignment = kVectorBytes / getByteWidth(element);
    bind(tensor + "." + axes.back(), makeConstant(1));
    axes.remove_suffix(1);
    reserveDense(tensor, axes, (rowLength + alignment - 1) / alignment * alignment, element);
  }

  /// Reserves a dense tensor. `innerStride` is the stride of the last of `axes`.
  void reserveDense(const std::string& tensor, std::string_view axes, int innerStride,
                    DataType element) {
    LaunchExpression stride = makeConstant(innerStride);
    for (const char axis : std::views::reverse(axes)) {
      bind(tensor + "." + axis, stride);
      stride = makeBinary(LaunchExpression::Op::Multiply, stride,
                          getParameter(std::string("size.") + axis));
    }
    reserve(tensor, stride, element);
  }

  /// Appends `count` elements to the workspace, aligned, and binds `tensor` to their address.
  void reserve(const std::string& tensor, const LaunchExpression& count, DataType element) {
    using enum LaunchExpression::Op;
    LaunchExpression& end = artifact_.workspaceBytes;
    end = makeBinary(Divide, makeBinary(Add, end, makeConstant(kVectorBytes - 1)),
                     makeConstant(kVectorBytes));
    end = makeBinary(Multiply, end, makeConstant(kVectorBytes));
    bind(tensor, makeBinary(Add, getParameter("workspace"), end));
    end = makeBinary(Add, end, makeBinary(Multiply, count, makeConstant(getByteWidth(element))));
  }

  LaunchExpression getParameter(const std::string& name) {
    std::vector<std::string>& names = artifact_.parameters;
    const int64_t index = std::ranges::find(names, name) - names.begin();
    if (index == std::ssize(names)) names.push_back(name);
    return {LaunchExpression::Op::Parameter, index};
  }

  void applyBindings() {
    for (Kernel& kernel : artifact_.kernels)
      for (Argument& argument : kernel.arguments) {
        substitute(argument.value);
        for (LaunchExpression& stride : argument.map.strideBytes) substitute(stride);
      }
  }

private:
  void bind(const std::string& name, LaunchExpression value) { bindings_[name] = std::move(value); }

  void substitute(LaunchExpression& expression) const {
    for (LaunchExpression& operand : expression.operands) substitute(operand);
    if (expression.op != LaunchExpression::Op::Parameter) return;
    if (const auto binding = bindings_.find(artifact_.parameters.at(expression.value));
        binding != bindings_.end())
      expression = binding->second;
  }

  Artifact& artifact_;
  std::map<std::string, LaunchExpression> bindings_;
};

} // namespace

std::optional<double> estimateFallbackCost(const KernelKey& key, const Variant& requested,
                                           const Target& target) {
  if (key.target.sm != target.sm || key.target.cpu > target.cpu) return std::nullopt;
  const Variant& compiled = key.variant;
  VariantRelaxation relaxation(requested);
  Variant& variant = relaxation.variant;
  // A call with no window passes bounds that mask out no key.
  relaxation.relaxFlag(variant.hasLeftWindowBound, compiled.hasLeftWindowBound, 1.05);
  relaxation.relaxFlag(variant.hasRightWindowBound, compiled.hasRightWindowBound, 1.05);
  // The diagonal alignment affects only windows and expressions.
  if (variant.ragged && compiled.ragged && !requested.hasLeftWindowBound &&
      !requested.hasRightWindowBound && !requested.score && !requested.keep &&
      variant.ragged->bottomRight != compiled.ragged->bottomRight) {
    variant.ragged->bottomRight = compiled.ragged->bottomRight;
    relaxation.slowdown *= 1.01;
  }
  relaxation.relaxFlag(variant.needsAccumulatorPromotion, compiled.needsAccumulatorPromotion, 1.5);
  for (const auto tensor : {&Variant::q, &Variant::k, &Variant::v, &Variant::out})
    relaxation.relaxLayout(variant.*tensor, compiled.*tensor);
  if (variant.mask && compiled.mask) {
    relaxation.relaxLayout(variant.mask->layout, compiled.mask->layout);
    relaxation.relaxFlag(variant.mask->perQuery, compiled.mask->perQuery, 1.2);
  }
  if (variant.backward && compiled.backward) {
    relaxation.relaxLayout(variant.backward->dOut, compiled.backward->dOut);
    relaxation.relaxFlag(variant.backward->deterministic, compiled.backward->deterministic, 1.05);
    for (const auto gradient : {&Backward::dQ, &Backward::dK, &Backward::dV})
      relaxation.relaxGradient((*variant.backward).*gradient, (*compiled.backward).*gradient);
    relaxation.relaxFlag(variant.backward->dSinks, compiled.backward->dSinks, 1.05);
    for (size_t index = 0; index < std::min(variant.tables.size(), compiled.tables.size()); ++index)
      relaxation.relaxFlag(variant.tables[index].derivative, compiled.tables[index].derivative,
                           1.5);
  }
  return variant == compiled ? std::optional(relaxation.slowdown) : std::nullopt;
}

Artifact redirectUnusedGradients(Artifact artifact, const Variant& compiled,
                                 const Variant& requested) {
  if (!compiled.backward) return artifact;
  const Backward &computed = *compiled.backward, &required = *requested.backward;
  // A packed tensor concatenates its sequences along the length dim, so it has no batch axis.
  const Ragged ragged = compiled.ragged.value_or(Ragged{});
  const std::string queryAxes = ragged.queryOffsets ? "gri" : "bgri";
  const std::string keyAxes = ragged.keyOffsets ? "gj" : "bgj";
  ParameterRebinder rebinder(artifact);
  if (computed.dQ && !required.dQ)
    rebinder.reserveAlignedRows("d_q", queryAxes + "d", compiled.headDim, compiled.element);
  if (computed.dK && !required.dK)
    rebinder.reserveAlignedRows("d_k", keyAxes + "d", compiled.headDim, compiled.element);
  if (computed.dV && !required.dV)
    rebinder.reserveAlignedRows("d_v", keyAxes + "e", compiled.valueDim, compiled.element);
  if (computed.dSinks && !required.dSinks)
    rebinder.reserveDense("d_sinks", "gr", 1, *compiled.sinks);
  for (size_t index = 0; index < compiled.tables.size(); ++index)
    if (const std::string name = "tensor" + std::to_string(index);
        compiled.tables[index].derivative && !requested.tables[index].derivative)
      rebinder.reserve("d_" + name, rebinder.getParameter(name + ".count"),
                       compiled.tables[index].element);
  rebinder.applyBindings();
  return artifact;
}

} // namespace attnc
