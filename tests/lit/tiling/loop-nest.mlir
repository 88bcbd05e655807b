// RUN: %opt %s --set=block_m=32,block_n=16,head_dim_tile_size=16,mma_kind=mma_sync --partition-kernels --tile \
// RUN:   | FileCheck %s

!a = !attn.tensor<"id", f32>
!b = !attn.tensor<"de", f32>
!c = !attn.tensor<"ie", f32>

// Items divide a wide axis, and a sum over one takes steps of half the width.
// CHECK-LABEL: tile.kernel "wide"
// CHECK: tile.grid(%c3_i32, %{{.*}})
// CHECK: scf.for {{.*}} to %c5_i32
// CHECK:   tile.dot {{.*}} (tensor<32x8xf32>, tensor<8x16xf32>, tensor<32x16xf32>)
attn.program "wide" fixed {d = 40 : i32, e = 40 : i32} {
  %a = attn.input "a" stored f32 : !a
  %b = attn.input "b" stored f32 : !b
  %c = attn.contract %a, %b : (!a, !b) -> !c
  attn.output %c as "c" stored f32 : !c
}

// -----

!p = !attn.tensor<"bij", f32>
!v = !attn.tensor<"bje", f32>
!out = !attn.tensor<"bie", f32>

// The view of v gains a dim of the same stride as its rows, so that it can end with the sequence.
// CHECK-LABEL: tile.kernel "lengths"
// CHECK: tile.view {{.*}} sizes[%size.b, %{{.*}}, %size.j, %c8_i32] strides[%v.b, %v.j, %v.j, %v.e]
// CHECK: tile.load_scalar %lens
attn.program "lengths" fixed {e = 8 : i32} {
  attn.ragged "j" lengths "lens"
  %p = attn.input "p" stored f32 : !p
  %v = attn.input "v" stored f32 : !v
  %out = attn.contract %p, %v : (!p, !v) -> !out
  attn.output %out as "out" stored f32 : !out
}

// -----

!p = !attn.tensor<"bij", f32>
!v = !attn.tensor<"bje", f32>
!out = !attn.tensor<"bie", f32>

// CHECK-LABEL: tile.kernel "pages"
// CHECK: %[[V:.*]] = tile.view %v sizes[%pages, %c5_i32, %c8_i32]
// CHECK: tile.load %[[V]][%c0_i32, {{.*}}] pages(
attn.program "pages" fixed {e = 8 : i32} {
  attn.ragged "j" lengths "lens" {page_size = 5 : i32}
  %p = attn.input "p" stored f32 : !p
  %v = attn.input "v" stored f32 : !v
  %out = attn.contract %p, %v : (!p, !v) -> !out
  attn.output %out as "out" stored f32 : !out
}

// -----

!q = !attn.tensor<"id", f32>
!k = !attn.tensor<"jd", f32>
!s = !attn.tensor<"ij", f32>
!at = !attn.tensor<"ij", i32>
!table = !attn.tensor<"A", f32>

// The tiles of a diagonal are added up in a sweep, and scattered once.
// CHECK-LABEL: tile.kernel "diagonal_1"
// CHECK: %[[SUM:.*]] = scf.for
// CHECK:   tile.dot
// CHECK:   arith.addf
// CHECK:   scf.yield
// CHECK: tile.scatter_add %[[SUM]], {{.*}} atomic
attn.program "diagonal" fixed {d = 8 : i32} tables {A = "count"} {
  %q = attn.input "q" stored f32 : !q
  %k = attn.input "k" stored f32 : !k
  %s = attn.contract %q, %k : (!q, !k) -> !s
  %places = attn.map : () -> !at {
    %i = attn.index "i"
    %j = attn.index "j"
    %distance = arith.subi %j, %i : i32
    attn.yield %distance : i32
  }
  %sums = attn.scatter_add %s places %places diagonal : (!s, !at) -> !table
  attn.output %sums as "sums" stored f32 : !table
}
