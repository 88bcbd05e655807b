#ifndef ATTNC_ATTN_TD
#define ATTNC_ATTN_TD

include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/OpAsmInterface.td"
include "mlir/IR/OpBase.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Attn_Dialect : Dialect {
  let name = "attn";
  let cppNamespace = "::attnc::attn";
  let summary = "Tensor algebra over named axes";
  let description = [{
    Each axis is a letter, as in einsum. An operand that lacks an axis of the result is broadcast
    along it. The dialect specifies neither tiling nor memory placement.
  }];
  let useDefaultTypePrinterParser = 1;
}

def Attn_Tensor : TypeDef<Attn_Dialect, "Tensor"> {
  let mnemonic = "tensor";
  let summary = "a tensor over named axes";
  let parameters = (ins StringRefParameter<>:$axes, "::mlir::Type":$elementType);
  let assemblyFormat = "`<` $axes `,` $elementType `>`";
  let genVerifyDecl = 1;
}

class Attn_Op<string mnemonic, list<Trait> traits = []> : Op<Attn_Dialect, mnemonic, traits>;

def Attn_ProgramOp : Attn_Op<"program", [IsolatedFromAbove, NoTerminator, SingleBlock,
                                         NoRegionArguments]> {
  let summary = "A computation from inputs to outputs";
  let description = [{
    `fixed` holds the sizes of the static axes; the other sizes are launch parameters. `tables` maps
    the axis of each flattened captured tensor to the parameter that holds its element count.
  }];
  let arguments = (ins StrAttr:$programName, DictionaryAttr:$fixed,
                       OptionalAttr<DictionaryAttr>:$tables);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat =
      "$programName `fixed` $fixed (`tables` $tables^)? attr-dict-with-keyword $region";
}

def Attn_RaggedOp : Attn_Op<"ragged", [HasParent<"ProgramOp">]> {
  let summary = "Gives an axis a separate length for each batch index b";
  let description = [{
    The attributes name launch parameters; see Variant.h. With `offsets`, each tensor that has both
    `axis` and b is stored packed. `lengths` and `pages` apply to the inputs that also have a static
    axis.
  }];
  let arguments = (ins StrAttr:$axis, OptionalAttr<StrAttr>:$offsets,
                       OptionalAttr<StrAttr>:$lengths, DefaultValuedAttr<I32Attr, "0">:$page_size);
  let assemblyFormat = "$axis (`offsets` $offsets^)? (`lengths` $lengths^)? attr-dict";
}

def Attn_SkipPrefixOp : Attn_Op<"skip_prefix", [HasParent<"ProgramOp">]> {
  let summary = "Reads a prefix of an axis as zeros, regardless of the memory contents";
  let description = [{
    It applies to the inputs that also have a static axis. The prefix length is `count`, plus
    the length of the axis `plus`, minus the length of the axis `minus`. It may be negative.
  }];
  let arguments = (ins StrAttr:$axis, I32:$count, OptionalAttr<StrAttr>:$plus,
                       OptionalAttr<StrAttr>:$minus);
  let assemblyFormat = "$axis $count (`plus` $plus^)? (`minus` $minus^)? attr-dict";
}

def Attn_ParameterOp : Attn_Op<"parameter", [Pure, HasParent<"ProgramOp">,
    DeclareOpInterfaceMethods<OpAsmOpInterface, ["getAsmResultNames"]>]> {
  let summary = "A scalar launch parameter. If `indirect`, the parameter is the scalar's address";
  let arguments = (ins StrAttr:$key, UnitAttr:$indirect);
  let results = (outs AnyTypeOf<[I32, I64, F32, F64]>:$result);
  let assemblyFormat = "$key (`indirect` $indirect^)? attr-dict `:` type($result)";
}

// A tensor's memory layout. `contiguous` and `aligned` are as in `LayoutClass`. A `temporary` is
// stored in the workspace: one kernel writes it, and later kernels read it.
defvar Attn_Memory = (ins StrAttr:$key, TypeAttr:$stored, UnitAttr:$contiguous, UnitAttr:$aligned,
                          UnitAttr:$temporary);
defvar Attn_MemoryFormat =
    "$key `stored` $stored (`contiguous` $contiguous^)? (`aligned` $aligned^)? attr-dict ";

def Attn_InputOp : Attn_Op<"input", [Pure, HasParent<"ProgramOp">,
    DeclareOpInterfaceMethods<OpAsmOpInterface, ["getAsmResultNames"]>]> {
  let summary = "A tensor read from memory, extended if the stored type is narrower";
  let arguments = Attn_Memory;
  let results = (outs Attn_Tensor:$result);
  let assemblyFormat = Attn_MemoryFormat # "`:` qualified(type($result))";
}

def Attn_OutputOp : Attn_Op<"output", [MemoryEffects<[MemWrite]>, HasParent<"ProgramOp">]> {
  let summary = "Writes a tensor to memory, rounded to the stored type";
  let description = [{
    `kernel` is the index of the kernel that writes it. With `accumulate`, that kernel's work tiles
    partition the value's reduction axis, and each adds its partial result to memory.
  }];
  let arguments = !con((ins Attn_Tensor:$value), Attn_Memory,
                       (ins UnitAttr:$accumulate, DefaultValuedAttr<I32Attr, "0">:$kernel));
  let assemblyFormat = !strconcat("$value `as` ", Attn_MemoryFormat,
                                  "`:` qualified(type($value))");
}

def Attn_ContractOp : Attn_Op<"contract", [Pure]> {
  let summary = "Tensor contraction over the shared axes that are not in the result";
  let description = [{
    The wider operand may first be rounded to the type of the narrower one.

        // s[i, j] = sum over d of q[i, d] * k[j, d]
        %s = attn.contract %q, %k : (!attn.tensor<"id", f16>, !attn.tensor<"jd", f16>)
                                    -> !attn.tensor<"ij", f32>
  }];
  let arguments = (ins Attn_Tensor:$lhs, Attn_Tensor:$rhs);
  let results = (outs Attn_Tensor:$result);
  let assemblyFormat = "$lhs `,` $rhs attr-dict `:` functional-type(operands, results)";
  let hasVerifier = 1;
}

def Attn_ReduceOp : Attn_Op<"reduce", [Pure]> {
  let summary = "Sum reduction over the axes that are not in the result";
  let arguments = (ins Attn_Tensor:$value);
  let results = (outs Attn_Tensor:$result);
  let assemblyFormat = "$value attr-dict `:` functional-type(operands, results)";
  let hasVerifier = 1;
}

def Attn_GatherOp : Attn_Op<"gather", [Pure, AllTypesMatch<["offsets", "places"]>]> {
  let summary = "Gathers elements of a captured tensor, which is an input with one axis";
  let description = [{
    `offsets` are the memory offsets of the elements, and `places` are their indices along the
    tensor's flattened axis. `diagonal` guarantees that both are invariant when the indices along
    the last two axes both increase by 1.
  }];
  let arguments = (ins Attn_Tensor:$table, Attn_Tensor:$offsets, Attn_Tensor:$places,
                       UnitAttr:$diagonal);
  let results = (outs Attn_Tensor:$result);
  let assemblyFormat = [{
    $table `[` $offsets `]` `places` $places (`diagonal` $diagonal^)? attr-dict
    `:` qualified(type($table)) `,` qualified(type($offsets)) `->` qualified(type($result))
  }];
  let hasVerifier = 1;
}

def Attn_ScatterAddOp : Attn_Op<"scatter_add", [Pure]> {
  let summary = "The transpose of a gather: sums the values that have the same index";
  let description = [{
    If the result has two axes, the work is partitioned along the first, and each partition holds a
    partial sum.
  }];
  let arguments = (ins Attn_Tensor:$values, Attn_Tensor:$places, UnitAttr:$diagonal);
  let results = (outs Attn_Tensor:$result);
  let assemblyFormat = [{
    $values `places` $places (`diagonal` $diagonal^)? attr-dict
    `:` functional-type(operands, results)
  }];
}

def Attn_RandomOp : Attn_Op<"random", [Pure]> {
  let summary = "The random values defined in Philox.h";
  let description = [{
    The first axis is the batch, the last two are i and j, and the remaining axes index the head.
  }];
  let arguments = (ins I64:$seed, I64:$offset);
  let results = (outs Attn_Tensor:$result);
  let assemblyFormat = "$seed `,` $offset attr-dict `:` qualified(type($result))";
}

def Attn_MapOp : Attn_Op<"map", [Pure, SingleBlock]> {
  let summary = "A scalar function of one element of each input";
  let arguments = (ins Variadic<Attn_Tensor>:$inputs);
  let results = (outs Attn_Tensor:$result);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = "$inputs attr-dict `:` functional-type($inputs, $result) $region";
  let hasRegionVerifier = 1;
}

def Attn_MaskOp : Attn_Op<"mask", [Pure, SingleBlock, AllTypesMatch<["value", "result"]>]> {
  let summary = "Masks out a logit where a predicate is false: its weight is 0 for any value";
  let description = [{
    The region takes one element of each input and yields i1. Only another mask or a softmax
    (including one from saved statistics) may use the result, so no op can unmask a logit. An
    `implied` mask only marks logits that are already -inf because its single input was added to
    them.
  }];
  let arguments = (ins Attn_Tensor:$value, Variadic<Attn_Tensor>:$inputs, UnitAttr:$implied);
  let results = (outs Attn_Tensor:$result);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = [{
    $value (`by` `(` $inputs^ `:` type($inputs) `)`)? (`implied` $implied^)? attr-dict
    `:` qualified(type($result)) $region
  }];
  let hasRegionVerifier = 1;
}

def Attn_IndexOp : Attn_Op<"index", [NoMemoryEffect, ParentOneOf<["MapOp", "MaskOp"]>,
    DeclareOpInterfaceMethods<OpAsmOpInterface, ["getAsmResultNames"]>]> {
  let summary = "The element's index along an axis";
  let arguments = (ins StrAttr:$axis);
  let results = (outs I32:$result);
  let assemblyFormat = "$axis attr-dict";
  let hasVerifier = 1;
}

def Attn_LengthOp : Attn_Op<"length", [NoMemoryEffect, ParentOneOf<["MapOp", "MaskOp"]>]> {
  let summary = "The length of an axis. If the axis is ragged, the result varies along b";
  let arguments = (ins StrAttr:$axis);
  let results = (outs I32:$result);
  let assemblyFormat = "$axis attr-dict";
}

def Attn_YieldOp : Attn_Op<"yield", [Pure, Terminator, ParentOneOf<["MapOp", "MaskOp"]>]> {
  let arguments = (ins AnyType:$value);
  let assemblyFormat = "$value attr-dict `:` type($value)";
}

def Attn_SoftmaxOp : Attn_Op<"softmax", [Pure, AllTypesMatch<["value", "result"]>]> {
  let summary = "base ^ x / sum of base ^ x along the last axis, where base = 2 ^ log2_base";
  let description = [{
    A row with no logit above -inf produces zeros. A `sink` is an extra logit per row, which is
    included in the row sum and the statistics.
  }];
  let arguments = (ins Attn_Tensor:$value, Optional<Attn_Tensor>:$sink, F64Attr:$log2_base);
  let results = (outs Attn_Tensor:$result);
  let assemblyFormat = [{
    $value (`sink` `(` $sink^ `:` qualified(type($sink)) `)`)? attr-dict
    `:` qualified(type($result))
  }];
}

def Attn_SinkWeightOp : Attn_Op<"sink_weight", [Pure]> {
  let summary = "The softmax weight of the sink, per row";
  let arguments = (ins Attn_Tensor:$softmax);
  let results = (outs Attn_Tensor:$result);
  let assemblyFormat = "$softmax attr-dict `:` functional-type(operands, results)";
  let hasVerifier = 1;
}

def Attn_StatisticsOp : Attn_Op<"statistics", [Pure, AllTypesMatch<["top", "log_total"]>]> {
  let summary = "The row statistics from which `attn.softmax_from_statistics` recomputes a softmax";
  let description = [{
    The row maximum, and log2 of the row sum of base ^ (x - row maximum), or +inf for an empty row.
    They are stored separately because adding a large maximum would round away the second term.
  }];
  let arguments = (ins Attn_Tensor:$softmax);
  let results = (outs Attn_Tensor:$top, Attn_Tensor:$log_total);
  let assemblyFormat =
      "$softmax attr-dict `:` qualified(type($softmax)) `->` qualified(type($top))";
  let hasVerifier = 1;
}

def Attn_LogSumExpOp : Attn_Op<"log_sum_exp", [Pure]> {
  let summary = "The natural logarithm of a softmax's denominator";
  let arguments = (ins Attn_Tensor:$softmax);
  let results = (outs Attn_Tensor:$result);
  let assemblyFormat = "$softmax attr-dict `:` functional-type(operands, results)";
  let hasVerifier = 1;
}

def Attn_SoftmaxFromStatisticsOp : Attn_Op<"softmax_from_statistics", [Pure, AllTypesMatch<["value", "result"]>,
                                         AllTypesMatch<["top", "log_total"]>]> {
  let summary = "A softmax computed elementwise from saved row statistics";
  let arguments = (ins Attn_Tensor:$value, Attn_Tensor:$top, Attn_Tensor:$log_total,
                       F64Attr:$log2_base);
  let results = (outs Attn_Tensor:$result);
  let assemblyFormat = [{
    $value `,` $top `,` $log_total attr-dict `:` qualified(type($result)) `,` qualified(type($top))
  }];
}

//===--- Autodiff -----------------------------------------------------------------------------===//

class Attn_PairOp<string mnemonic> : Attn_Op<mnemonic, [HasParent<"ProgramOp">]> {
  let arguments = (ins Attn_Tensor:$value, Attn_Tensor:$given);
  let assemblyFormat = "$value `,` $given attr-dict `:` type(operands)";
}

def Attn_CotangentOp : Attn_PairOp<"cotangent"> {
  let summary = "Declares a cotangent: adds the sum of `value * given` to the loss";
}

def Attn_SavedOp : Attn_PairOp<"saved"> {
  let summary = "Declares that the forward pass saved `value` in the input `given`";
}

def Attn_InputTangentOp : Attn_PairOp<"input_tangent"> {
  let summary = "Declares that the tangent of `value` is `given`";
}

def Attn_TangentOp : Attn_Op<"tangent", [Pure, AllTypesMatch<["value", "result"]>]> {
  let summary = "The directional derivative (JVP) of a tensor, given the input tangents";
  let arguments = (ins Attn_Tensor:$value);
  let results = (outs Attn_Tensor:$result);
  let assemblyFormat = "$value attr-dict `:` qualified(type($result))";
}

def Attn_GradientOp : Attn_Op<"gradient", [Pure]> {
  let summary = "The gradient of the loss for a tensor, reduced over the axes not in the result";
  let arguments = (ins Attn_Tensor:$value);
  let results = (outs Attn_Tensor:$result);
  let assemblyFormat = "$value attr-dict `:` functional-type(operands, results)";
}

#endif
