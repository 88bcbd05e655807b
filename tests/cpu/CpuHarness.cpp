#include "tests/cpu/CpuHarness.h"

#include "codegen/cpu/CpuCodegen.h"
#include "jit/Lowering.h"
#include "runtime/device/DeviceQuery.h"

#include "mlir/Parser/Parser.h"
#include "llvm/Support/FormatVariadic.h"

#include <bit>
#include <cmath>
#include <regex>
#include <sys/mman.h>
#include <unistd.h>

namespace attnc::test {
namespace {

const llvm::fltSemantics& semanticsOf(DataType element) {
  if (element == DataType::F16) return llvm::APFloat::IEEEhalf();
  if (element == DataType::BF16) return llvm::APFloat::BFloat();
  return element == DataType::F32 ? llvm::APFloat::IEEEsingle() : llvm::APFloat::IEEEdouble();
}

Artifact compile(const std::string& vectorCode, CpuLevel level) {
  mlir::DialectRegistry registry;
  registerDialects(registry);
  registerCpuDialects(registry);
  mlir::MLIRContext context(registry, mlir::MLIRContext::Threading::DISABLED);
  const auto module = mlir::parseSourceString<mlir::ModuleOp>(vectorCode, &context);
  mlir::PassManager passes(&context);
  buildPipeline(passes, LoweringStage::Lowered, LoweringStage::Legalized, {}, {.cpu = level});
  EXPECT_TRUE(mlir::succeeded(passes.run(*module)));
  return emitCpu(*module, {.cpu = level});
}

Artifact compileForHost(const std::string& vectorCode, CpuLevel level) {
  const CpuLevel host = getHostTarget().cpu;
#ifdef __x86_64__
  // The level's own instructions cannot run here, but they must compile, and link with no library.
  if (level > host) loadCpuCode(compile(vectorCode, level));
#endif
  return compile(vectorCode, std::min(level, host));
}

} // namespace

std::string nameOfLevel(const testing::TestParamInfo<CpuLevel>& info) {
  return std::array{"Portable", "Avx2", "Avx512", "Avx512Bf16"}[static_cast<int>(info.param)];
}

FencedBytes::FencedBytes(int64_t size) {
  const int64_t page = getpagesize(), usable = (size + page - 1) / page * page;
  void* pages = mmap(nullptr, usable + page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  mapping.reset(pages, [=](void* mapped) { munmap(mapped, usable + page); });
  mprotect(pages, usable, PROT_READ | PROT_WRITE);
  std::memset(pages, 0xff, usable);
  start = static_cast<char*>(pages) + usable - size;
}

TestMatrix::TestMatrix(DataType element, int64_t rows, int64_t columns, int64_t step)
    : element(element), rows(rows), columns(columns), step(step), stride(columns * step + 3),
      bytes(rows * columns == 0
                ? 0
                : ((rows - 1) * stride + (columns - 1) * step + 1) * getByteWidth(element)) {}

char* TestMatrix::at(int64_t row, int64_t column) const {
  return bytes.data() + (row * stride + column * step) * getByteWidth(element);
}

double TestMatrix::get(int64_t row, int64_t column) const {
  uint64_t bits = 0;
  std::memcpy(&bits, at(row, column), getByteWidth(element));
  if (element == DataType::Bool) return static_cast<double>(bits);
  return llvm::APFloat(semanticsOf(element), llvm::APInt(8 * getByteWidth(element), bits))
      .convertToDouble();
}

void TestMatrix::set(int64_t row, int64_t column, double value) const {
  uint64_t bits = value > 0;
  if (element != DataType::Bool) {
    llvm::APFloat rounded(value);
    bool inexact = false;
    rounded.convert(semanticsOf(element), llvm::APFloat::rmNearestTiesToEven, &inexact);
    bits = rounded.bitcastToAPInt().getZExtValue();
  }
  std::memcpy(at(row, column), &bits, getByteWidth(element));
}

void TestMatrix::randomize(std::mt19937& random) const {
  std::normal_distribution<double> normal;
  for (int64_t row = 0; row < rows; ++row)
    for (int64_t column = 0; column < columns; ++column) set(row, column, normal(random));
}

TestKernel::TestKernel(const Variant& variant, const Schedule& schedule, CpuLevel level)
    : artifact(compileForHost(
          Lowering(variant, schedule, {.cpu = level}).print(LoweringStage::Lowered), level)),
      code(loadCpuCode(artifact)) {}

TestKernel::TestKernel(const std::string& text, CpuLevel level)
    : artifact(compileForHost(
          Lowering(text, LoweringStage::Nv, {}, {.cpu = level}).print(LoweringStage::Lowered),
          level)),
      code(loadCpuCode(artifact)) {}

void TestKernel::run(std::map<std::string, int64_t> parameters) const {
  const auto inOrder = [&] {
    return llvm::map_to_vector(artifact.parameters,
                               [&](const auto& name) { return parameters[name]; });
  };
  const FencedBytes workspace(llvm::alignTo(artifact.workspaceBytes.evaluate(inOrder()), 16));
  parameters["workspace"] = reinterpret_cast<int64_t>(workspace.data());
  const auto values = inOrder();
  for (const Kernel& kernel : artifact.kernels) {
    const auto slots = llvm::map_to_vector(kernel.arguments, [&](const Argument& argument) {
      const int64_t value = argument.value.evaluate(values);
      if (argument.kind != Argument::Kind::F32) return value;
      return int64_t{std::bit_cast<int32_t>(static_cast<float>(std::bit_cast<double>(value)))};
    });
    for (int64_t item = 0; item < kernel.blocks.evaluate(values); ++item)
      code->function(kernel.name)(slots.data(), item, FencedBytes(kernel.scratchBytes).data());
  }
}

std::string typeOf(DataType element) {
  return std::array{"i8", "f16", "bf16", "f32", "f64"}[static_cast<int>(element)];
}

void run(CpuLevel level, const Operands& operands, int items, const std::string& body,
         const std::string& prelude) {
  std::string text = "tile.kernel \"test\" {\n%unit = arith.constant 1 : i64\n";
  for (int i = 0; i < 10; ++i) text += llvm::formatv("%c{0} = arith.constant {0} : i32\n", i);
  std::map<std::string, int64_t> parameters{{"items", items}};
  for (const auto& [name, matrix] : operands) {
    text += llvm::formatv(R"(
      %{0}.base = tile.parameter "{0}" : i64
      %{0}.rows = tile.parameter "{0}.rows" : i32
      %{0}.columns = tile.parameter "{0}.columns" : i32
      %{0}.stride = tile.parameter "{0}.stride" : i64
      %{0} = tile.view %{0}.base sizes[%{0}.rows, %{0}.columns] strides[%{0}.stride, %unit]
          : !tile.view<{1}>
    )",
                          name, typeOf(matrix->element));
    parameters.insert({{name, matrix->address()},
                       {name + ".rows", matrix->rows},
                       {name + ".columns", matrix->columns},
                       {name + ".stride", matrix->stride}});
  }
  text += prelude +
          "\n%items = tile.parameter \"items\" : i32\ntile.grid(%items) {\n^bb0(%item: i32):\n" +
          std::regex_replace(body, std::regex("\\$T"), typeOf(operands.at("a")->element)) + "}\n}";
  TestKernel(text, level).run(parameters);
}

bool same(double a, double b) {
  return std::isnan(a) ? std::isnan(b) : a == b && std::signbit(a) == std::signbit(b);
}

void fillWithIntegers(const TestMatrix& matrix, std::mt19937& random) {
  for (int64_t row = 0; row < matrix.rows; ++row)
    for (int64_t column = 0; column < matrix.columns; ++column)
      matrix.set(row, column, static_cast<int>(random() % 7) - 3);
}

} // namespace attnc::test
