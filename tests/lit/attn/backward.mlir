// DEFINE: %{derive} = %opt %s --reverse-mode-autodiff --rematerialize --hoist-scalars
// RUN: %{derive} | FileCheck %s --check-prefix=FLASH
// RUN: %{derive} --partition-kernels --tile | FileCheck %s --check-prefix=SEPARATE
// RUN: %{derive} --set=dq_reduction=atomic --partition-kernels --tile | FileCheck %s --check-prefix=ATOMIC
// RUN: %{derive} --set=dq_reduction=atomic,mma_kind=wgmma,block_m=64,block_n=64,consumer_warp_count=4 \
// RUN:   --partition-kernels --tile --decompose-to-maps --linearize-grid --promote-to-shared-memory --schedule-tiles \
// RUN:   --specialize-warps --reorder-async-mma | FileCheck %s --check-prefix=BATCHED

// The softmax is gone, its mean comes from the output, and the scale follows the products.
// FLASH-NOT: attn.softmax
// FLASH: attn.softmax_from_statistics %{{.*}}, %top, %log_total
// FLASH: attn.reduce {{.*}} (!attn.tensor<"ie", f32>) -> !attn.tensor<"i", f32>
// FLASH: %[[DK:.*]] = attn.contract %[[DS:.*]], %q
// FLASH-NEXT: attn.map %[[DK]]
// FLASH: %[[DQ:.*]] = attn.contract %[[DS]], %k
// FLASH-NEXT: attn.map %[[DQ]]

// SEPARATE: tile.kernel
// SEPARATE-COUNT-3: tile.dot
// SEPARATE-NOT: tile.dot
// SEPARATE: tile.kernel
// SEPARATE-COUNT-4: tile.dot
// SEPARATE-NOT: {{tile.dot|tile.kernel}}

// ATOMIC: tile.kernel
// ATOMIC-NOT: tile.dot
// ATOMIC: tile.kernel
// ATOMIC-COUNT-4: tile.dot
// ATOMIC: %[[PART:.*]] = tile.dot %{{.*}} transposed, %
// ATOMIC-NEXT: tile.accumulate %[[PART]], {{.*}} atomic
// ATOMIC: tile.kernel
// ATOMIC-NOT: tile.dot

// BATCHED: consumer
// BATCHED: nv.mma
// BATCHED-NOT: nv.await
// BATCHED: nv.mma
// BATCHED-COUNT-2: nv.await
// BATCHED: nv.store_shared
// BATCHED: nv.mma
// BATCHED-NOT: nv.await
// BATCHED: %[[DQ:.*]] = nv.mma %{{.*}} transposed, %
// BATCHED-NEXT: %[[DK:.*]] = nv.mma
// BATCHED: nv.await %[[DQ]]
// BATCHED-NEXT: tile.accumulate
// BATCHED-NEXT: nv.await %[[DK]]

!s = !attn.tensor<"ij", f32>
!row = !attn.tensor<"i", f32>
!out = !attn.tensor<"ie", f32>
attn.program "attention" fixed {d = 64 : i32, e = 64 : i32} {
  %q = attn.input "q" stored f16 contiguous aligned : !attn.tensor<"id", f16>
  %k = attn.input "k" stored f16 contiguous aligned : !attn.tensor<"jd", f16>
  %v = attn.input "v" stored f16 contiguous aligned : !attn.tensor<"je", f16>
  %scale = attn.parameter "scale" : f32
  %s = attn.contract %q, %k : (!attn.tensor<"id", f16>, !attn.tensor<"jd", f16>) -> !s
  %x = attn.map %s : (!s) -> !s {
  ^bb0(%a: f32):
    %scaled = arith.mulf %a, %scale : f32
    attn.yield %scaled : f32
  }
  %p = attn.softmax %x {log2_base = 1.4426950408889634} : !s
  %o = attn.contract %p, %v : (!s, !attn.tensor<"je", f16>) -> !out
  %most, %sum = attn.statistics %p : !s -> !row

  %out = attn.input "out" stored f16 : !out
  %top = attn.input "top" stored f32 : !row
  %log_total = attn.input "log_total" stored f32 : !row
  %d_out = attn.input "d_out" stored f16 contiguous aligned : !attn.tensor<"ie", f16>
  attn.saved %o, %out : !out, !out
  attn.saved %most, %top : !row, !row
  attn.saved %sum, %log_total : !row, !row
  attn.cotangent %o, %d_out : !out, !attn.tensor<"ie", f16>

  %d_v = attn.gradient %v : (!attn.tensor<"je", f16>) -> !attn.tensor<"je", f32>
  attn.output %d_v as "d_v" stored f16 : !attn.tensor<"je", f32>
  %d_k = attn.gradient %k : (!attn.tensor<"jd", f16>) -> !attn.tensor<"jd", f32>
  attn.output %d_k as "d_k" stored f16 : !attn.tensor<"jd", f32>
  %d_q = attn.gradient %q : (!attn.tensor<"id", f16>) -> !attn.tensor<"id", f32>
  attn.output %d_q as "d_q" stored f16 : !attn.tensor<"id", f32>
}
