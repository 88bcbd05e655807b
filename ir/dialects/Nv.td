#ifndef ATTNC_NV_TD
#define ATTNC_NV_TD

include "ir/dialects/Tile.td"

def Nv_Dialect : Dialect {
  let name = "nv";
  let cppNamespace = "::attnc::nv";
  let summary = "Warp specialization, multi-stage pipelines and fragments for NVIDIA GPUs";
  let description = [{
    The tile-level ops operate on whole tiles, whose rows are divided equally among the consumer
    warps. The `distribute` pass lowers them and the `tile` ops to the thread-level ops, which form
    the program of one thread.
  }];
  let useDefaultTypePrinterParser = 1;
}

class Nv_TileHolder<string name, string typeMnemonic, string typeSummary>
    : TypeDef<Nv_Dialect, name> {
  let mnemonic = typeMnemonic;
  let summary = typeSummary;
  let parameters = (ins "::mlir::RankedTensorType":$tile);
  let assemblyFormat = "`<` $tile `>`";
}

def Nv_Pipeline : Nv_TileHolder<"Pipeline", "pipeline", "a multi-stage circular buffer in shared memory">;
def Nv_Stage : Nv_TileHolder<"Stage", "stage", "a full pipeline stage, valid until it is released">;
def Nv_Pending : Nv_TileHolder<"Pending", "pending", "the result of an asynchronous MMA">;

def Nv_Registers : TypeDef<Nv_Dialect, "Registers"> {
  let mnemonic = "registers";
  let summary = "an array of one thread's registers";
  let parameters = (ins "int64_t":$size, "::mlir::Type":$elementType);
  let assemblyFormat = "`<` $size `,` $elementType `>`";
}

class Nv_Op<string mnemonic, list<Trait> traits = []> : Op<Nv_Dialect, mnemonic, traits>;

class Nv_HoldsSameTile<string from, string to, string make> : TypesMatchWith<
    "both hold the same tile", from, to, make>;

def Nv_LaunchOp : Nv_Op<"launch", [NoTerminator, SingleBlock]> {
  let summary = "The body of each thread block. Its argument is the block index";
  let arguments = (ins I32:$blocks, I32Attr:$threads, DefaultValuedAttr<I32Attr, "0">:$shared);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = "$blocks `blocks` `of` $threads attr-dict-with-keyword $region";
}

def Nv_WarpOp : Nv_Op<"warp", [Pure]> {
  let summary = "The index of this warp. Consumer warps have the lowest indices";
  let results = (outs I32:$result);
  let assemblyFormat = "attr-dict";
}

//===--- Tile level ---------------------------------------------------------------------------===//

def Nv_PipelineOp : Nv_Op<"pipeline"> {
  let summary = "A pipeline for tiles of a view or, without one, for tiles computed by the warps";
  let description = [{
    Tiles are consumed in FIFO order. A `bulk` pipeline is filled by TMA, and has a full and an
    empty mbarrier per stage. Any other pipeline is filled by all threads, and synchronizes with
    `nv.barrier`. `offset` and `barriers` are offsets into shared memory.
  }];
  let arguments = (ins Optional<Tile_ViewType>:$view, I32Attr:$stages, UnitAttr:$bulk,
                       OptionalAttr<I32Attr>:$offset, OptionalAttr<I32Attr>:$barriers);
  let results = (outs Nv_Pipeline:$result);
  let assemblyFormat = [{
    ($view^)? `stages` $stages (`bulk` $bulk^)? attr-dict
    `:` functional-type(operands, results)
  }];
  let hasVerifier = 1;
}

def Nv_CopyAsyncOp : Nv_Op<"copy_async", [AttrSizedOperandSegments]> {
  let summary = "Starts a `tile.load` into a pipeline's next stage, once that stage is empty";
  let arguments = (ins Nv_Pipeline:$ring, Variadic<I32>:$indices, Variadic<AnyInteger>:$pages,
                       Optional<I32>:$first_row);
  let assemblyFormat = [{
    $ring `[` $indices `]` (`pages` `(` $pages^ `:` type($pages) `)`)?
    (`from` $first_row^)? attr-dict
    `:` qualified(type($ring))
  }];
}

def Nv_StoreSharedOp : Nv_Op<"store_shared", [Nv_HoldsSameTile<"ring", "value",
    "::llvm::cast<PipelineType>($_self).getTile()">]> {
  let summary = "Writes each warp's rows of a tile into a pipeline's next stage";
  let description = [{
    The pipeline has two stages. Its `nv.wait` synchronizes all warps, which also guarantees that
    they have released the other stage.
  }];
  let arguments = (ins Tile_Tile:$value, Nv_Pipeline:$ring);
  let assemblyFormat = "$value `,` $ring attr-dict `:` qualified(type($ring))";
}

def Nv_LoadSharedOp : Nv_Op<"load_shared"> {
  let summary = "Loads a stage into f32 registers: one f32 row, or a whole tile of 16-bit floats";
  let arguments = (ins Nv_Stage:$slot, UnitAttr:$transposed);
  let results = (outs Tile_Tile:$result);
  let assemblyFormat = [{
    $slot (`transposed` $transposed^)? attr-dict `:` qualified(type($slot)) `->` type($result)
  }];
}

def Nv_WaitOp : Nv_Op<"wait", [Nv_HoldsSameTile<"ring", "result",
    "StageType::get($_ctxt, ::llvm::cast<PipelineType>($_self).getTile())">]> {
  let summary = "Waits until a pipeline's next stage is full, and returns that stage";
  let description = [{
    The stage is released exactly once, in the same block, after its last MMA is awaited. Waits and
    releases therefore match for any loop trip count.
  }];
  let arguments = (ins Nv_Pipeline:$ring);
  let results = (outs Nv_Stage:$result);
  let assemblyFormat = "$ring attr-dict `:` qualified(type($ring))";
  let hasVerifier = 1;
}

def Nv_ReleaseOp : Nv_Op<"release"> {
  let summary = "Releases a pipeline stage to the producer";
  let arguments = (ins Nv_Stage:$slot);
  let assemblyFormat = "$slot attr-dict `:` qualified(type($slot))";
}

def Nv_BarrierOp : Nv_Op<"barrier"> {
  let summary = "Synchronizes all threads, and waits for the copies into non-TMA pipelines";
  let assemblyFormat = "attr-dict";
}

def Nv_MmaOp : Nv_Op<"mma"> {
  let summary = "A `tile.dot` on the tensor cores: wgmma if its result is pending, else mma.sync";
  let arguments = (ins AnyTypeOf<[Tile_Tile, Nv_Stage]>:$lhs, Nv_Stage:$rhs,
                       Optional<Tile_Tile>:$accumulator, UnitAttr:$transposed,
                       UnitAttr:$lhs_transposed);
  let results = (outs AnyTypeOf<[Tile_Tile, Nv_Pending]>:$result);
  let assemblyFormat = [{
    $lhs (`transposed` $lhs_transposed^)? `,` $rhs (`transposed` $transposed^)?
    (`plus` $accumulator^)? attr-dict
    `:` functional-type(operands, results)
  }];
  let hasVerifier = 1;
}

def Nv_AwaitOp : Nv_Op<"await", [Nv_HoldsSameTile<"pending", "result",
    "::llvm::cast<PendingType>($_self).getTile()">]> {
  let summary = "The only use of a pending result. MMAs that were issued later stay in flight";
  let arguments = (ins Nv_Pending:$pending);
  let results = (outs Tile_Tile:$result);
  let assemblyFormat = "$pending attr-dict `:` qualified(type($pending))";
}

def Nv_RolesOp : Nv_Op<"roles", [NoTerminator, SingleBlock, NoRegionArguments]> {
  let summary = "One thread of the last warpgroup runs `producer`; the other warpgroups `consumer`";
  let regions = (region SizedRegion<1>:$producer, SizedRegion<1>:$consumer);
  let assemblyFormat = "attr-dict `producer` $producer `consumer` $consumer";
}

def Nv_PingpongWaitOp : Nv_Op<"pingpong_wait"> {
  let summary = "Ping-pong scheduling: waits for the previous warpgroup to arrive";
  let assemblyFormat = "attr-dict";
}

def Nv_PingpongArriveOp : Nv_Op<"pingpong_arrive"> {
  let summary = "Ping-pong scheduling: signals the next warpgroup, without blocking";
  let assemblyFormat = "attr-dict";
}

def Nv_ThreadReduceAddOp : Nv_Op<"thread_reduce_add", [Pure, AllTypesMatch<["initial", "result"]>]> {
  let summary = "A `tile.row_sum` in which each of a row's four lanes keeps a partial sum";
  let arguments = (ins Tile_Tile:$value, Tile_Tile:$initial);
  let results = (outs Tile_Tile:$result);
  let assemblyFormat = "$value `,` $initial attr-dict `:` type($value) `->` type($result)";
}

def Nv_QuadReduceAddOp : Nv_Op<"quad_reduce_add", [Pure, AllTypesMatch<["parts", "result"]>]> {
  let summary = "Reduces the partial sums of `nv.thread_reduce_add` across the four lanes of a quad";
  let arguments = (ins Tile_Tile:$parts);
  let results = (outs Tile_Tile:$result);
  let assemblyFormat = "$parts attr-dict `:` type($result)";
}

//===--- Thread level -------------------------------------------------------------------------===//

def Nv_ThreadOp : Nv_Op<"thread", [Pure]> {
  let summary = "The index of this thread in its block";
  let results = (outs I32:$result);
  let assemblyFormat = "attr-dict";
}

def Nv_SharedOp : Nv_Op<"shared", [Pure]> {
  let summary = "The address of the block's shared memory, a multiple of 1024";
  let results = (outs I32:$result);
  let assemblyFormat = "attr-dict";
}

def Nv_TensorMapOp : Nv_Op<"tensor_map", [Pure, AttrSizedOperandSegments]> {
  let summary = "The address of a TMA descriptor that the launch encodes; innermost dim first";
  let arguments = (ins I64:$base, Variadic<I64>:$extents, Variadic<I64>:$strideBytes,
                       DenseI32ArrayAttr:$box, I32Attr:$elementBytes, I32Attr:$swizzleBytes);
  let results = (outs I64:$result);
  let assemblyFormat = "$base `extents` `[` $extents `]` `strides` `[` $strideBytes `]` attr-dict";
}

def Nv_AllocateOp : Nv_Op<"allocate"> {
  let summary = "Allocates an uninitialized register array";
  let results = (outs Res<Nv_Registers, "", [MemAlloc]>:$result);
  let assemblyFormat = "attr-dict `:` qualified(type($result))";
}

class Nv_IsElement<string name> : TypesMatchWith<"the value is one element", "array", name,
    "::llvm::cast<RegistersType>($_self).getElementType()">;

def Nv_GetOp : Nv_Op<"get", [MemoryEffects<[MemRead]>, Nv_IsElement<"result">]> {
  let summary = "Reads a register. The index is a constant once loops are unrolled";
  let arguments = (ins Nv_Registers:$array, I32:$index);
  let results = (outs AnyType:$result);
  let assemblyFormat = "$array `[` $index `]` attr-dict `:` qualified(type($array))";
}

def Nv_SetOp : Nv_Op<"set", [MemoryEffects<[MemWrite]>, Nv_IsElement<"value">]> {
  let summary = "Writes a register";
  let arguments = (ins Nv_Registers:$array, I32:$index, AnyType:$value);
  let assemblyFormat = "$array `[` $index `]` `=` $value attr-dict `:` qualified(type($array))";
}

def Nv_SliceOp : Nv_Op<"slice", [Pure]> {
  let summary = "A contiguous slice of a register array";
  let arguments = (ins Nv_Registers:$array, I32:$start);
  let results = (outs Nv_Registers:$result);
  let assemblyFormat = [{
    $array `[` $start `]` attr-dict `:` qualified(type($array)) `->` qualified(type($result))
  }];
}

def Nv_PtxOp : Nv_Op<"ptx"> {
  let summary = "A PTX instruction";
  let description = [{
    In `text`, `$r` is the result and `$0`, `$1`, ... are the operands, where an array expands to a
    braced list. Operand 0 is an output array if `writes` is "=", or a read-write array if it is
    "+". A `pure` instruction may be moved or eliminated. Instructions with the same `mnemonic` must
    have the same text and signature.
  }];
  let arguments = (ins StrAttr:$mnemonic, StrAttr:$text, Variadic<AnyType>:$inputs,
                       DefaultValuedStrAttr<StrAttr, "">:$writes, UnitAttr:$pure);
  let results = (outs Optional<AnyType>:$result);
  let assemblyFormat =
      "$mnemonic $text `(` $inputs `)` attr-dict `:` functional-type($inputs, results)";
}

#endif
