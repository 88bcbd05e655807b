// RUN: %opt %s --set=block_m=4,block_n=16 --tile --online-softmax --split-kv --verify-diagnostics \
// RUN:   | FileCheck %s

!s = !attn.tensor<"ij", f32>
!v = !attn.tensor<"je", f32>
!out = !attn.tensor<"ie", f32>

// The first kernel stores the maximum and both sums, undivided. The second has no product.
// CHECK-LABEL: tile.kernel "attention"
// CHECK: tile.reserve
// CHECK: %[[PARTS:.*]]:3 = scf.for
// CHECK:   tile.dot
// CHECK-NOT: tile.normalize
// CHECK: tile.store %[[PARTS]]#0
// CHECK: tile.store %[[PARTS]]#1
// CHECK: tile.store %[[PARTS]]#2
// CHECK-LABEL: tile.kernel "attention_merge"
// CHECK: %[[MERGED:.*]]:3 = scf.for
// CHECK-COUNT-3: tile.load
// CHECK-COUNT-2: tile.exp
// CHECK-NOT: tile.dot
// CHECK: %[[OUT:.*]] = tile.normalize %[[MERGED]]#2 by %[[MERGED]]#1
// CHECK: tile.store %[[OUT]]
attn.program "attention" fixed {e = 8 : i32} {
  %s = attn.input "s" stored f32 : !s
  %v = attn.input "v" stored f32 : !v
  %p = attn.softmax %s {log2_base = 1.0} : !s
  %out = attn.contract %p, %v : (!s, !v) -> !out
  attn.output %out as "out" stored f32 : !out
}

// -----

// expected-error @+1 {{the schedule asks for split-KV, but no loop is an online softmax}}
module {
  attn.program "copy" fixed {} {
    %x = attn.input "x" stored f32 : !attn.tensor<"ij", f32>
    attn.output %x as "y" stored f32 : !attn.tensor<"ij", f32>
  }
}
