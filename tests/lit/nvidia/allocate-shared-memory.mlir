// RUN: %opt %s --allocate-shared-memory --verify-diagnostics | FileCheck %s

!view = !tile.view<f16>

// Buffers start at multiples of 1024. Only a bulk ring has barriers, two of 8 bytes for each stage.
// CHECK: nv.pipeline {{.*}} stages 3 {offset = 0 : i32}
// CHECK: nv.pipeline {{.*}} stages 2 bulk {barriers = 19456 : i32, offset = 3072 : i32}
// CHECK: nv.launch {{.*}} {shared = 19488 : i32}
tile.kernel "rings" {
  %base, %stride, %n, %c0, %c1 = "test.values"() : () -> (i64, i64, i32, i32, i32)
  %view = tile.view %base sizes [%n, %n] strides [%stride, %stride] aligned : !view
  %small = nv.pipeline %view stages 3 : (!view) -> !nv.pipeline<tensor<16x16xf16>>
  %large = nv.pipeline %view stages 2 bulk : (!view) -> !nv.pipeline<tensor<64x64xf16>>
  nv.launch %n blocks of 128 {
  ^bb0(%block: i32):
  }
}

// -----

!view = !tile.view<f16>

tile.kernel "narrow" {
  %base, %stride, %n, %c0, %c1 = "test.values"() : () -> (i64, i64, i32, i32, i32)
  %view = tile.view %base sizes [%n, %n] strides [%stride, %stride] aligned : !view
  // expected-error @+1 {{needs a multiple of 16 rows, each a multiple of 32 bytes}}
  %ring = nv.pipeline %view stages 1 : (!view) -> !nv.pipeline<tensor<16x8xf16>>
  nv.launch %n blocks of 128 {
  ^bb0(%block: i32):
  }
}
