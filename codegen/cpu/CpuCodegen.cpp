#include "codegen/cpu/CpuCodegen.h"

#include "codegen/LaunchPlan.h"
#include "codegen/cpu/LlvmBackend.h"
#include "passes/utils/Builder.h"
#include "support/Errors.h"

#include "mlir/Conversion/ArithToLLVM/ArithToLLVM.h"
#include "mlir/Conversion/ControlFlowToLLVM/ControlFlowToLLVM.h"
#include "mlir/Conversion/LLVMCommon/ConversionTarget.h"
#include "mlir/Conversion/LLVMCommon/TypeConverter.h"
#include "mlir/Conversion/MathToLLVM/MathToLLVM.h"
#include "mlir/Conversion/SCFToControlFlow/SCFToControlFlow.h"
#include "mlir/Conversion/UBToLLVM/UBToLLVM.h"
#include "mlir/Conversion/VectorToLLVM/ConvertVectorToLLVM.h"
#include "mlir/Dialect/Arith/Transforms/Passes.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlow.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Utils/StaticValueUtils.h"
#include "mlir/Target/LLVMIR/Dialect/Builtin/BuiltinToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/LLVMIR/LLVMToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Export.h"
#include "llvm/IR/Module.h"

using namespace mlir;

namespace attnc {
namespace {

/// Replaces a `tile.kernel` with a `CpuFunction`, and returns its launch description.
Kernel outlineKernel(tile::KernelOp kernel, LaunchPlan& plan) {
  auto grid = *kernel.getOps<tile::GridOp>().begin();
  if (grid.getExtents().size() != 1) throw CompilerError("a CPU grid must have one extent");
  Kernel launch{.name = kernel.getKernelName().str(),
                .blocks = plan.buildExpression(grid.getExtents()[0])};

  IrBuilder builder(kernel);
  Type pointerType = builder.getType<LLVM::LLVMPointerType>(), argumentType = builder.getI64Type();
  auto function = LLVM::LLVMFuncOp::create(
      builder, launch.name,
      LLVM::LLVMFunctionType::get(builder.getType<LLVM::LLVMVoidType>(),
                                  {pointerType, argumentType, pointerType}));
  function.setNoUnwind(true);
  Block* entry = function.addEntryBlock(builder);
  Value arguments = entry->getArgument(0), workTileIndex = entry->getArgument(1);
  Value scratch = entry->getArgument(2);
  function.setArgAttr(2, LLVM::LLVMDialect::getNoAliasAttrName(), builder.getUnitAttr());
  function.setArgAttr(2, LLVM::LLVMDialect::getAlignAttrName(), builder.getI64IntegerAttr(64));

  builder.setInsertionPointToStart(entry);
  for (auto parameter : collect<tile::ParameterOp>(kernel)) {
    const auto index = static_cast<int32_t>(launch.arguments.size());
    launch.arguments.push_back(plan.buildArgument(parameter));
    Value address = LLVM::GEPOp::create(builder, pointerType, argumentType, arguments,
                                        ArrayRef<LLVM::GEPArg>{index});
    parameter.replaceAllUsesWith(
        LLVM::LoadOp::create(builder, parameter.getType(), address).getRes());
    parameter.erase();
  }
  for (auto allocation : collect<LLVM::AllocaOp>(grid)) {
    launch.scratchBytes = static_cast<int>(*getConstantIntValue(allocation.getArraySize()));
    allocation.replaceAllUsesWith(scratch);
    allocation.erase();
  }
  grid.getBody()->getArgument(0).replaceAllUsesWith(builder(workTileIndex).toI32());
  entry->getOperations().splice(entry->end(), kernel.getBody()->getOperations());
  entry->getOperations().splice(entry->end(), grid.getBody()->getOperations());
  LLVM::ReturnOp::create(builder, ValueRange{});
  grid.erase();
  kernel.erase();
  return launch;
}

/// These ops lower to one libm call per lane. Outlining one function per op and type keeps the code
/// small, and prevents LLVM from substituting functions that the loader does not provide.
void outlineLibraryCalls(ModuleOp module) {
  SmallVector<Operation*> calls;
  module.walk([&](Operation* op) {
    if (isa<math::SinOp, math::CosOp, math::PowFOp, arith::RemFOp>(op)) calls.push_back(op);
  });
  DenseMap<std::pair<OperationName, Type>, LLVM::LLVMFuncOp> functions;
  for (Operation* op : calls) {
    Type type = op->getResult(0).getType();
    LLVM::LLVMFuncOp& function = functions[{op->getName(), type}];
    IrBuilder builder(op);
    if (!function) {
      const OpBuilder::InsertionGuard guard(builder);
      builder.setInsertionPointToEnd(module.getBody());
      function = LLVM::LLVMFuncOp::create(
          builder, (op->getName().getStringRef() + "." + Twine(functions.size())).str(),
          LLVM::LLVMFunctionType::get(type, llvm::to_vector(op->getOperandTypes())),
          LLVM::Linkage::Internal);
      function.setNoUnwind(true);
      builder.setInsertionPointToStart(function.addEntryBlock(builder));
      Operation* clone = builder.clone(*op);
      clone->setOperands(ValueRange(function.getArguments()));
      LLVM::ReturnOp::create(builder, clone->getResults());
    }
    op->replaceAllUsesWith(LLVM::CallOp::create(builder, function, op->getOperands()));
    op->erase();
  }
}

LogicalResult convertToLlvmDialect(ModuleOp module) {
  outlineLibraryCalls(module);
  // Without hardware FMA, llvm.fma is a library call, whereas llvm.fmuladd is two instructions.
  for (auto fma : collect<math::FmaOp>(module)) {
    IrBuilder builder(fma);
    fma->replaceAllUsesWith(LLVM::FMulAddOp::create(builder, fma.getA(), fma.getB(), fma.getC()));
    fma.erase();
  }
  MLIRContext* context = module.getContext();
  context->loadDialect<cf::ControlFlowDialect>();
  const LLVMTypeConverter typeConverter(context);
  RewritePatternSet patterns(context);
  populateSCFToControlFlowConversionPatterns(patterns);
  arith::populateCeilFloorDivExpandOpsPatterns(patterns);
  arith::populateArithToLLVMConversionPatterns(typeConverter, patterns);
  cf::populateControlFlowToLLVMConversionPatterns(typeConverter, patterns);
  ub::populateUBToLLVMConversionPatterns(typeConverter, patterns);
  populateMathToLLVMConversionPatterns(typeConverter, patterns);
  populateVectorToLLVMConversionPatterns(typeConverter, patterns);
  LLVMConversionTarget conversionTarget(*context);
  conversionTarget.addLegalOp<ModuleOp>();
  return applyFullConversion(module, conversionTarget, std::move(patterns));
}

/// Fills in the launch plan of `artifact`, and returns the kernels as LLVM IR.
std::unique_ptr<llvm::Module> translateToLlvmIr(ModuleOp module, Artifact& artifact,
                                                llvm::LLVMContext& llvmContext) {
  MLIRContext& context = *module.getContext();
  std::string diagnostics;
  const ScopedDiagnosticHandler handler(
      &context, [&](Diagnostic& diagnostic) { diagnostics += "\n" + diagnostic.str(); });
  const auto require = [&](bool isSuccess) {
    if (!isSuccess) throw CompilerError("lowering to LLVM failed:" + diagnostics);
  };

  LaunchPlan plan(artifact);
  for (auto kernel : collect<tile::KernelOp>(module)) {
    plan.reserveWorkspace(kernel);
    artifact.kernels.push_back(outlineKernel(kernel, plan));
  }
  require(succeeded(convertToLlvmDialect(module)));

  registerBuiltinDialectTranslation(context);
  registerLLVMDialectTranslation(context);
  auto translated = translateModuleToLLVMIR(module, llvmContext, "attnc");
  require(translated != nullptr);
  return translated;
}

} // namespace

Artifact emitCpu(ModuleOp module, const Target& target) {
  Artifact artifact{target};
  llvm::LLVMContext context;
  artifact.binary = compileToObject(*translateToLlvmIr(module, artifact, context), target.cpu);
  return artifact;
}

std::string emitLlvm(ModuleOp module, const Target& target) {
  Artifact artifact{target};
  llvm::LLVMContext context;
  return compileToText(*translateToLlvmIr(module, artifact, context), target.cpu);
}

} // namespace attnc
