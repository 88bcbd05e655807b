// RUN: %opt %s --set=block_m=32,block_n=16 --tile --online-softmax --build-block-mask | FileCheck %s

!s = !attn.tensor<"hij", f32>
!v = !attn.tensor<"hje", f32>
!out = !attn.tensor<"hie", f32>
!ids = !attn.tensor<"A", i32>
!rows = !attn.tensor<"i", i32>
!columns = !attn.tensor<"j", i32>

// Ids along each side are bounded once a tile, and no score is looked at. All heads share a list.
// CHECK-LABEL: tile.kernel "bound_rows_0"
// CHECK: tile.kernel "bound_columns_0"
// CHECK-NOT: tile.any
// CHECK: tile.kernel "list_0"
// CHECK: ^bb0(%{{[^:]*}}: i32, %{{[^:]*}}: i32):
// CHECK: tile.kernel "documents"
// CHECK: scf.for
// CHECK-SAME: iter_args
// CHECK:   tile.load_scalar
// CHECK:   scf.if
// CHECK-NEXT: tile.mask
// CHECK: {tile.nonempty}
attn.program "documents" fixed {e = 8 : i32} tables {A = "count"} {
  %s = attn.input "s" stored f32 : !s
  %v = attn.input "v" stored f32 : !v
  %ids = attn.input "ids" stored i32 : !ids
  %i = attn.map : () -> !rows {
    %at = attn.index "i"
    attn.yield %at : i32
  }
  %j = attn.map : () -> !columns {
    %at = attn.index "j"
    attn.yield %at : i32
  }
  %of_i = attn.gather %ids[%i] places %i : !ids, !rows -> !rows
  %of_j = attn.gather %ids[%j] places %j : !ids, !columns -> !columns
  %masked = attn.mask %s by (%of_i, %of_j : !rows, !columns) : !s {
  ^bb0(%a: i32, %b: i32):
    %same = arith.cmpi eq, %a, %b : i32
    attn.yield %same : i1
  }
  %p = attn.softmax %masked {log2_base = 1.0} : !s
  %out = attn.contract %p, %v : (!s, !v) -> !out
  attn.output %out as "out" stored f32 : !out
}

// -----

!s = !attn.tensor<"ij", f32>
!v = !attn.tensor<"je", f32>
!out = !attn.tensor<"ie", f32>

// A bias is scanned, unless its first element shows it to be no mask. Where it is all zeros, the
// sweep does not read it.
// CHECK-LABEL: tile.kernel "scan_0"
// CHECK: tile.load {{.*}} -> tensor<1x1xf32>
// CHECK: scf.for
// CHECK:   tile.load {{.*}} -> tensor<32x16xf32>
// CHECK-COUNT-2: tile.any
// CHECK: tile.kernel "list_0"
// CHECK: tile.kernel "bias"
// CHECK: scf.if
// CHECK-NEXT: tile.load
// CHECK: else
// CHECK: tile.splat
attn.program "bias" fixed {e = 8 : i32} {
  %s = attn.input "s" stored f32 : !s
  %v = attn.input "v" stored f32 : !v
  %bias = attn.input "bias" stored f32 : !s
  %biased = attn.map %s, %bias : (!s, !s) -> !s {
  ^bb0(%a: f32, %b: f32):
    %sum = arith.addf %a, %b : f32
    attn.yield %sum : f32
  }
  %masked = attn.mask %biased by (%bias : !s) implied : !s {
  ^bb0(%b: f32):
    %lowest = arith.constant 0xFF800000 : f32
    %finite = arith.cmpf une, %b, %lowest : f32
    attn.yield %finite : i1
  }
  %p = attn.softmax %masked {log2_base = 1.0} : !s
  %out = attn.contract %p, %v : (!s, !v) -> !out
  attn.output %out as "out" stored f32 : !out
}

// -----

!s = !attn.tensor<"ij", f32>
!v = !attn.tensor<"je", f32>
!out = !attn.tensor<"ie", f32>

// A linear mask needs no list.
// CHECK-NOT: tile.kernel "list
// CHECK-LABEL: tile.kernel "causal"
// CHECK: tile.skippable
attn.program "causal" fixed {e = 8 : i32} {
  %s = attn.input "s" stored f32 : !s
  %v = attn.input "v" stored f32 : !v
  %masked = attn.mask %s : !s {
    %i = attn.index "i"
    %j = attn.index "j"
    %keep = arith.cmpi sle, %j, %i : i32
    attn.yield %keep : i1
  }
  %p = attn.softmax %masked {log2_base = 1.0} : !s
  %out = attn.contract %p, %v : (!s, !v) -> !out
  attn.output %out as "out" stored f32 : !out
}
