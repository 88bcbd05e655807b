// RUN: %opt %s --set=block_m=32,block_n=16,head_dim_alignment=8 --tile | FileCheck %s

// An axis of fixed size is padded into one tile. A sum over another axis is a sweep.
// CHECK-LABEL: tile.kernel "product"
// CHECK: tile.grid
// CHECK: %[[SUM:.*]] = scf.for {{.*}} iter_args(%[[SO_FAR:.*]] = {{.*}}) -> (tensor<32x24xf32>)
// CHECK-DAG: %[[A:.*]] = tile.load {{.*}} -> tensor<32x16xf16>
// CHECK-DAG: %[[B:.*]] = tile.load {{.*}} -> tensor<16x24xf16>
// CHECK: tile.dot %[[A]], %[[B]] plus %[[SO_FAR]]
// CHECK: tile.store %[[SUM]]
attn.program "product" fixed {e = 20 : i32} {
  %a = attn.input "a" stored f16 : !attn.tensor<"ij", f16>
  %b = attn.input "b" stored f16 : !attn.tensor<"je", f16>
  %c = attn.contract %a, %b
      : (!attn.tensor<"ij", f16>, !attn.tensor<"je", f16>) -> !attn.tensor<"ie", f32>
  attn.output %c as "c" stored f32 : !attn.tensor<"ie", f32>
}

// -----

// A softmax adds a sweep for its maxima and one for its totals. Each masks the keys past the end.
// CHECK-LABEL: tile.kernel "attention"
// CHECK: %[[Q:.*]] = tile.load {{.*}} -> tensor<32x8xf16>
// CHECK: %[[TOP:.*]] = scf.for
// CHECK:   tile.dot %[[Q]], %{{.*}} transposed
// CHECK:   tile.mask
// CHECK:     arith.cmpi slt, %{{.*}}, %size.j
// CHECK:   tile.row_max
// CHECK: %[[TOTAL:.*]] = scf.for
// CHECK:   tile.mask
// CHECK:   tile.exp %{{.*}} minus %[[TOP]]
// CHECK:   tile.row_sum
// CHECK: %[[OUT:.*]] = scf.for
// CHECK:   tile.mask
// CHECK:   tile.exp %{{.*}} minus %[[TOP]]
// CHECK:   tile.normalize %{{.*}} by %[[TOTAL]]
// CHECK:   %[[P:.*]] = tile.truncf
// CHECK:   tile.dot %[[P]], %{{.*}} plus
// CHECK: tile.store %[[OUT]]
attn.program "attention" fixed {d = 8 : i32, e = 8 : i32} {
  %q = attn.input "q" stored f16 : !attn.tensor<"id", f16>
  %k = attn.input "k" stored f16 : !attn.tensor<"jd", f16>
  %v = attn.input "v" stored f16 : !attn.tensor<"je", f16>
  %s = attn.contract %q, %k
      : (!attn.tensor<"id", f16>, !attn.tensor<"jd", f16>) -> !attn.tensor<"ij", f32>
  %p = attn.softmax %s {log2_base = 1.0} : !attn.tensor<"ij", f32>
  %out = attn.contract %p, %v
      : (!attn.tensor<"ij", f32>, !attn.tensor<"je", f16>) -> !attn.tensor<"ie", f32>
  attn.output %out as "out" stored f16 : !attn.tensor<"ie", f32>
}
