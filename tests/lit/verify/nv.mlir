// RUN: %opt %s --verify-diagnostics

!factor = tensor<64x64xf16>
!ring = !nv.pipeline<!factor>
%view = "test.values"() : () -> !tile.view<f16>
// expected-error @+1 {{needs a view made by tile.view}}
%ring = nv.pipeline %view stages 1 : (!tile.view<f16>) -> !ring

// -----

!factor = tensor<64x64xf16>
!ring = !nv.pipeline<!factor>
tile.kernel "k" {
  %x, %n = "test.values"() : () -> (i64, i32)
  %view = tile.view %x sizes [%n, %n] strides [%x, %x] : !tile.view<f32>
  // expected-error @+1 {{cannot convert as it copies}}
  %ring = nv.pipeline %view stages 1 : (!tile.view<f32>) -> !ring
}

// -----

tile.kernel "k" {
  %x, %n = "test.values"() : () -> (i64, i32)
  %view = tile.view %x sizes [%n, %n] strides [%x, %x] : !tile.view<f32>
  // expected-error @+1 {{is bulk, which needs an aligned view of at most five dims}}
  %ring = nv.pipeline %view stages 1 bulk : (!tile.view<f32>) -> !nv.pipeline<tensor<64x64xf32>>
}

// -----

!factor = tensor<64x64xf16>
!ring = !nv.pipeline<!factor>
%ring = "test.values"() : () -> !ring
// expected-error @+1 {{must be released exactly once, in its own block}}
%slot = nv.wait %ring : !ring

// -----

!factor = tensor<64x64xf16>
!ring = !nv.pipeline<!factor>
!slot = !nv.stage<!factor>
%ring = "test.values"() : () -> !ring
// expected-error @+1 {{must be released exactly once, in its own block}}
%slot = nv.wait %ring : !ring
nv.release %slot : !slot
nv.release %slot : !slot

// -----

!factor = tensor<64x64xf16>
!ring = !nv.pipeline<!factor>
!slot = !nv.stage<!factor>
%ring, %maybe = "test.values"() : () -> (!ring, i1)
// expected-error @+1 {{must be released exactly once, in its own block}}
%slot = nv.wait %ring : !ring
scf.if %maybe {
  nv.release %slot : !slot
}

// -----

!factor = tensor<64x64xf16>
!ring = !nv.pipeline<!factor>
!slot = !nv.stage<!factor>
%ring = "test.values"() : () -> !ring
// expected-error @+1 {{may be used only by products}}
%slot = nv.wait %ring : !ring
"test.use"(%slot) : (!slot) -> ()
nv.release %slot : !slot

// -----

!factor = tensor<64x64xf16>
!sum = tensor<64x64xf32>
!ring = !nv.pipeline<!factor>
!slot = !nv.stage<!factor>
!pending = !nv.pending<!sum>
%ring = "test.values"() : () -> !ring
// expected-error @+1 {{is released before a product that reads it has finished}}
%slot = nv.wait %ring : !ring
%pending = nv.mma %slot, %slot : (!slot, !slot) -> !pending
nv.release %slot : !slot
%s = nv.await %pending : !pending

// -----

!factor = tensor<64x64xf16>
!sum = tensor<64x64xf32>
!slot = !nv.stage<!factor>
!pending = !nv.pending<!sum>
%slot = "test.values"() : () -> !slot
// expected-error @+1 {{must be awaited exactly once, in its own block}}
%pending = nv.mma %slot, %slot : (!slot, !slot) -> !pending

// -----

!factor = tensor<64x64xf16>
!sum = tensor<64x64xf32>
!slot = !nv.stage<!factor>
!pending = !nv.pending<!sum>
%slot, %maybe = "test.values"() : () -> (!slot, i1)
// expected-error @+1 {{must be awaited exactly once, in its own block}}
%pending = nv.mma %slot, %slot : (!slot, !slot) -> !pending
scf.if %maybe {
  %s = nv.await %pending : !pending
}

// -----

!sum = tensor<64x64xf32>
!pending = !nv.pending<!sum>
!wide = !nv.stage<!sum>
%slot = "test.values"() : () -> !wide
// expected-error @+1 {{is asynchronous, which needs 16-bit factors}}
%pending = nv.mma %slot, %slot : (!wide, !wide) -> !pending
%s = nv.await %pending : !pending
