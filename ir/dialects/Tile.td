#ifndef ATTNC_TILE_TD
#define ATTNC_TILE_TD

include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/OpAsmInterface.td"
include "mlir/IR/OpBase.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Tile_Dialect : Dialect {
  let name = "tile";
  let cppNamespace = "::attnc::tile";
  let summary = "Target-neutral loops over static tiles";
  let description = [{
    A tile is a value: a `tensor` of two static dims. Per-row values form an Mx1 tile. Memory is
    accessed only through views. Loops are `scf.for` over i32, and scalar ops are `arith` and
    `math`.
  }];
  let useDefaultTypePrinterParser = 1;
}

def Tile_ViewType : TypeDef<Tile_Dialect, "View"> {
  let mnemonic = "view";
  let summary = "a view of memory";
  let parameters = (ins "::mlir::Type":$elementType);
  let assemblyFormat = "`<` $elementType `>`";
}

def Tile_Tile : Type<CPred<"::attnc::tile::isTile($_self)">, "a tile of two static dims",
                     "::mlir::RankedTensorType">;

class Tile_Op<string mnemonic, list<Trait> traits = []> : Op<Tile_Dialect, mnemonic, traits>;

def Tile_KernelOp : Tile_Op<"kernel", [IsolatedFromAbove, NoTerminator, SingleBlock,
                                       NoRegionArguments]> {
  let summary = "One kernel launch";
  let description = [{ Holds parameters, derived scalars and views, and one `tile.grid`. }];
  let arguments = (ins StrAttr:$kernelName);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = "$kernelName attr-dict-with-keyword $region";
}

def Tile_ParameterOp : Tile_Op<"parameter", [Pure, HasParent<"KernelOp">,
    DeclareOpInterfaceMethods<OpAsmOpInterface, ["getAsmResultNames"]>]> {
  let summary = "A named launch parameter. An address is an i64";
  let arguments = (ins StrAttr:$key);
  let results = (outs AnyTypeOf<[I32, I64, F32, F64]>:$result);
  let assemblyFormat = "$key attr-dict `:` type($result)";
}

def Tile_ReserveOp : Tile_Op<"reserve", [HasParent<"KernelOp">]> {
  let summary = "The number of bytes of the parameter `workspace` in use while this kernel runs";
  let arguments = (ins I64:$bytes);
  let assemblyFormat = "$bytes attr-dict";
}

def Tile_GridOp : Tile_Op<"grid", [RecursiveMemoryEffects, NoTerminator, SingleBlock,
                                   HasParent<"KernelOp">]> {
  let summary = "A grid of independent work tiles";
  let description = [{
    Runs its body once for each index below the extents, in any order. `uneven` means that the cost
    of a work tile increases with the last index, or decreases if `falling` is set. A body that
    contains no tile values runs on one thread.

        tile.grid (%rowTiles, %columnTiles) { ^bb0(%row: i32, %column: i32): ... }
  }];
  let arguments = (ins Variadic<I32>:$extents, UnitAttr:$uneven, UnitAttr:$falling);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = "`(` $extents `)` (`uneven` $uneven^)? attr-dict-with-keyword $region";
  let hasVerifier = 1;
}

def Tile_ViewOp : Tile_Op<"view", [Pure, SameVariadicOperandSize, HasParent<"KernelOp">]> {
  let summary = "A strided array in memory";
  let description = [{
    Element (x0, x1, ...) is stored at `base + (x0 * stride0 + x1 * stride1 + ...) * element size`.
    `aligned` guarantees `LayoutClass::Aligned`, and `aligned_transposed` guarantees it for the view
    with its last two dims swapped. A boolean array has i8 elements.
  }];
  let arguments = (ins I64:$base, Variadic<I32>:$sizes, Variadic<I64>:$strides, UnitAttr:$aligned,
                       UnitAttr:$aligned_transposed);
  let results = (outs Tile_ViewType:$result);
  let assemblyFormat = [{
    $base `sizes` `[` $sizes `]` `strides` `[` $strides `]` (`aligned` $aligned^)? attr-dict
    `:` qualified(type($result))
  }];
  let hasVerifier = 1;
}

def Tile_LoadOp : Tile_Op<"load", [NoMemoryEffect, AttrSizedOperandSegments]> {
  let summary = "Reads a tile of a view's last two dims, from memory that this kernel only reads";
  let description = [{
    result[y, x] = view[i0, ..., iRow + y, iColumn + x], or zero beyond the sizes of the last two
    dims, where memory is not accessed. Indices are nonnegative, and leading indices are in range.
    Rows whose index iRow + y is below `first_row` are zero too.
    The column index is a multiple of the tile's width if the view is `aligned` or its width is
    constant. The result's float type may be wider than the view's.

    With `pages`, the view's first dim indexes pages with a constant row count, and the first index
    is 0. `pages` is the i64 address of an i32 page table, and an i32 length. Row iRow + y is zero
    at or beyond that length; otherwise `lookUpPagedRow` in passes/utils/Paging.h computes its
    location. On a GPU, a row whose page id is out of range is NaN.
  }];
  let arguments = (ins Tile_ViewType:$view, Variadic<I32>:$indices, Variadic<AnyInteger>:$pages,
                       Optional<I32>:$first_row);
  let results = (outs Tile_Tile:$result);
  let builders = [OpBuilder<(ins "::mlir::Type":$type, "::mlir::Value":$view,
                                 "::mlir::ValueRange":$indices),
      [{ build($_builder, $_state, type, view, indices, ::mlir::ValueRange(), nullptr); }]>];
  let assemblyFormat = [{
    $view `[` $indices `]` (`pages` `(` $pages^ `:` type($pages) `)`)?
    (`from` $first_row^)? attr-dict
    `:` qualified(type($view)) `->` type($result)
  }];
  let hasVerifier = 1;
}

def Tile_StoreOp : Tile_Op<"store", [MemoryEffects<[MemWrite]>]> {
  let summary = "Writes the in-bounds elements of a tile to a view, rounding to nearest even";
  let arguments = (ins Tile_Tile:$value, Tile_ViewType:$view, Variadic<I32>:$indices);
  let assemblyFormat =
      "$value `,` $view `[` $indices `]` attr-dict `:` type($value) `->` qualified(type($view))";
  let hasVerifier = 1;
}

def Tile_AccumulateOp : Tile_Op<"accumulate", [MemoryEffects<[MemRead, MemWrite]>]> {
  let summary = "Adds the in-bounds elements of a tile to a view, in place";
  let description = [{
    The view has the tile's element type. Unless it is `atomic`, no other work tile accesses these
    elements.
  }];
  let arguments = (ins Tile_Tile:$value, Tile_ViewType:$view, Variadic<I32>:$indices,
                       UnitAttr:$atomic);
  let assemblyFormat = [{
    $value `,` $view `[` $indices `]` (`atomic` $atomic^)? attr-dict
    `:` type($value) `->` qualified(type($view))
  }];
  let hasVerifier = 1;
}

def Tile_ScatterAddOp : Tile_Op<"scatter_add", [MemoryEffects<[MemRead, MemWrite]>,
                                                AllShapesMatch<["value", "offsets"]>]> {
  let summary = "Adds each nonzero element to memory at its i32 offset from a base address";
  let description = [{
    Offsets may repeat. Unless it is `atomic`, no other work tile accesses that memory, and the
    order of the additions is fixed.
  }];
  let arguments = (ins Tile_Tile:$value, I64:$base, Tile_Tile:$offsets, UnitAttr:$atomic);
  let assemblyFormat = [{
    $value `,` $base `[` $offsets `]` (`atomic` $atomic^)? attr-dict
    `:` type($value) `,` type($offsets)
  }];
}

// Not speculatable, because its offset may be in range only under the enclosing control flow.
def Tile_LoadScalarOp : Tile_Op<"load_scalar", [NoMemoryEffect]> {
  let summary = "Loads a scalar at an offset from an address, in memory this kernel only reads";
  let description = [{
    The offset is in elements. A `stored` float is extended to the result type. In the region of a
    map, only the offset may differ between elements, and it must be in range for all of them,
    including those past the end of a view.
  }];
  let arguments = (ins I64:$base, I32:$offset, TypeAttr:$stored);
  let results = (outs AnyTypeOf<[I8, I32, I64, F32, F64]>:$result);
  let assemblyFormat = "$base `[` $offset `]` `stored` $stored attr-dict `->` type($result)";
}

def Tile_StoreScalarOp : Tile_Op<"store_scalar", [MemoryEffects<[MemWrite]>]> {
  let summary = "Writes a scalar at an offset from an address. The offset is in elements";
  let arguments = (ins AnyTypeOf<[I32, I64]>:$value, I64:$base, I32:$offset);
  let assemblyFormat = "$value `,` $base `[` $offset `]` attr-dict `:` type($value)";
}

def Tile_AnyOp : Tile_Op<"any", [Pure]> {
  let summary = "Whether any element of a tile of i32 is nonzero";
  let arguments = (ins Tile_Tile:$value);
  let results = (outs I1:$result);
  let assemblyFormat = "$value attr-dict `:` type($value)";
}

def Tile_RandomOp : Tile_Op<"random", [Pure]> {
  let summary = "The random values of Philox.h, as i32, for the tile that starts at (row, column)";
  let description = [{
    `stream` is the two words of the key, then the two of the salt. Rows are Philox.h's i and
    columns its j, or the reverse if `transposed`. `row` and `column` are multiples of the tile
    size.
  }];
  let arguments = (ins I32:$row, I32:$column, Variadic<I32>:$stream, UnitAttr:$transposed);
  let results = (outs Tile_Tile:$result);
  let assemblyFormat = [{
    `[` $row `,` $column `]` `of` $stream (`transposed` $transposed^)? attr-dict `:` type($result)
  }];
}

def Tile_SplatOp : Tile_Op<"splat", [Pure, TypesMatchWith<"the value is one element", "result",
    "value", "::llvm::cast<::mlir::ShapedType>($_self).getElementType()">]> {
  let summary = "Broadcasts a scalar to a tile";
  let arguments = (ins AnyType:$value);
  let results = (outs Tile_Tile:$result);
  let assemblyFormat = "$value attr-dict `:` type($result)";
}

def Tile_DotOp : Tile_Op<"dot", [Pure]> {
  let summary = "Matrix multiplication";
  let description = [{
    result[m, n] = accumulator[m, n] + sum over k of lhs[m, k] * rhs[k, n], with rhs[n, k] if
    `transposed`, and lhs[k, m] if `lhs_transposed`. Both operands have the same element type. The
    accumulator is f32, or f64 for f64 operands.
  }];
  let arguments = (ins Tile_Tile:$lhs, Tile_Tile:$rhs, Optional<Tile_Tile>:$accumulator,
                       UnitAttr:$transposed, UnitAttr:$lhs_transposed);
  let results = (outs Tile_Tile:$result);
  let assemblyFormat = [{
    $lhs (`transposed` $lhs_transposed^)? `,` $rhs (`transposed` $transposed^)?
    (`plus` $accumulator^)? attr-dict
    `:` functional-type(operands, results)
  }];
  let hasVerifier = 1;
}

def Tile_TruncFOp : Tile_Op<"truncf", [Pure, SameOperandsAndResultShape]> {
  let summary = "Rounds a matmul operand to 16 bits. A target may keep more precision";
  let arguments = (ins Tile_Tile:$value);
  let results = (outs Tile_Tile:$result);
  let assemblyFormat = "$value attr-dict `:` type($value) `->` type($result)";
  let hasVerifier = 1;
}

def Tile_MapOp : Tile_Op<"map", [Pure, SingleBlock]> {
  let summary = "A scalar function of each element";
  let description = [{
    The region takes one element of each input and may use outer scalars. An input's dim of size 1
    is broadcast. Floats in the region are f32 or f64, and are not reassociated or fused.

        %scaled = tile.map %x, %factor : (tensor<8x4xf32>, tensor<8x1xf32>) -> tensor<8x4xf32> {
        ^bb0(%a: f32, %b: f32):
          %product = arith.mulf %a, %b : f32
          tile.yield %product : f32
        }
  }];
  let arguments = (ins Variadic<Tile_Tile>:$inputs);
  let results = (outs Tile_Tile:$result);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = "$inputs attr-dict `:` functional-type($inputs, $result) $region";
  let hasRegionVerifier = 1;
}

def Tile_MaskOp : Tile_Op<"mask", [Pure, SingleBlock, AllTypesMatch<["value", "result"]>]> {
  let summary = "Sets elements to -inf where a predicate is false";
  let description = [{
    The region takes one element of each input, as in `tile.map`, and yields i1. An `implied` mask
    only marks elements that are already -inf because its single input was added to them.
  }];
  let arguments = (ins Tile_Tile:$value, Variadic<Tile_Tile>:$inputs, UnitAttr:$implied);
  let results = (outs Tile_Tile:$result);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = [{
    $value (`by` `(` $inputs^ `:` type($inputs) `)`)? (`implied` $implied^)? attr-dict
    `:` type($result) $region
  }];
  let hasRegionVerifier = 1;
}

// Not speculatable, so that no pass hoists it out of its region.
def Tile_PositionOp : Tile_Op<"position", [NoMemoryEffect, ParentOneOf<["MapOp", "MaskOp"]>]> {
  let summary = "The element's row (dim 0) or column (dim 1) within the result tile";
  let arguments = (ins ConfinedAttr<I32Attr, [IntMinValue<0>, IntMaxValue<1>]>:$dim);
  let results = (outs I32:$result);
  let assemblyFormat = "$dim attr-dict";
}

def Tile_YieldOp : Tile_Op<"yield", [Pure, Terminator, ParentOneOf<["MapOp", "MaskOp"]>]> {
  let arguments = (ins AnyType:$value);
  let assemblyFormat = "$value attr-dict `:` type($value)";
}

class Tile_ReduceOp<string mnemonic>
    : Tile_Op<mnemonic, [Pure, AllTypesMatch<["initial", "result"]>]> {
  let arguments = (ins Tile_Tile:$value, Tile_Tile:$initial);
  let results = (outs Tile_Tile:$result);
  let assemblyFormat = "$value `,` $initial attr-dict `:` type($value) `->` type($result)";
  let hasVerifier = 1;
}

def Tile_RowMaxOp : Tile_ReduceOp<"row_max"> {
  let summary = "The maximum of each row and its initial value. NaN propagation is unspecified";
}

def Tile_RowSumOp : Tile_ReduceOp<"row_sum"> {
  let summary = "The sum of each row and its initial value, in a fixed but unspecified order";
}

def Tile_ExpOp : Tile_Op<"exp", [Pure, AllTypesMatch<["value", "result"]>]> {
  let summary = "result[y, x] = base ^ (value[y, x] - shift[y]), where base = 2 ^ log2_base";
  let description = [{ The shift is at least the maximum of its row, and is not -inf. }];
  let arguments = (ins Tile_Tile:$value, Tile_Tile:$shift, F64Attr:$log2_base);
  let results = (outs Tile_Tile:$result);
  let assemblyFormat = "$value `minus` $shift attr-dict `:` type($value) `,` type($shift)";
  let hasVerifier = 1;
}

def Tile_NormalizeOp : Tile_Op<"normalize", [Pure, AllTypesMatch<["value", "result"]>]> {
  let summary = "result[y, x] = value[y, x] / total[y], or 0 where the total is 0";
  let arguments = (ins Tile_Tile:$value, Tile_Tile:$total);
  let results = (outs Tile_Tile:$result);
  let assemblyFormat = "$value `by` $total attr-dict `:` type($value) `,` type($total)";
  let hasVerifier = 1;
}

#endif
