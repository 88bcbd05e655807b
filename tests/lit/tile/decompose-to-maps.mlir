// RUN: %opt %s --decompose-to-maps | FileCheck %s \
// RUN:   --implicit-check-not='tile.{{mask|exp|normalize}} '

!tile = tensor<4x8xf32>
!row = tensor<4x1xf32>

// A masked logit is replaced, not added to, so not even a NaN survives.
// CHECK-LABEL: "mask"
// CHECK: %[[MINUS_INFINITY:.*]] = arith.constant 0xFF800000
// CHECK: ^bb0(%[[X:.*]]: f32):
// CHECK: arith.select %{{.*}}, %[[X]], %[[MINUS_INFINITY]]
tile.kernel "mask" {
  %x, %keep = "test.values"() : () -> (!tile, i1)
  %masked = tile.mask %x : !tile {
    tile.yield %keep : i1
  }
}

// With a power of two, k * shift is exact, so one fma does. Huge shifts get a slope of 1.
// CHECK-LABEL: "exact_base"
// CHECK: math.absf
// CHECK: arith.select
// CHECK: %[[EXPONENT:.*]] = math.fma
// CHECK-NEXT: math.exp2 %[[EXPONENT]]
tile.kernel "exact_base" {
  %x, %top = "test.values"() : () -> (!tile, !row)
  %p = tile.exp %x minus %top {log2_base = 2.0} : !tile, !row
}

// With any other, an fma would leave a residue at the maximum.
// CHECK-LABEL: "other_base"
// CHECK-NOT: math.fma
// CHECK: %[[DIFFERENCE:.*]] = arith.subf
// CHECK-NEXT: %[[EXPONENT:.*]] = arith.mulf %[[DIFFERENCE]]
// CHECK-NEXT: math.exp2 %[[EXPONENT]]
tile.kernel "other_base" {
  %x, %top = "test.values"() : () -> (!tile, !row)
  %p = tile.exp %x minus %top {log2_base = 1.5} : !tile, !row
}

// One division for each row. Only a total of exactly 0 gives zeros: a NaN stays.
// CHECK-LABEL: "normalize"
// CHECK: %[[ZERO:.*]] = arith.constant 0.0
// CHECK: tile.map {{.*}} -> tensor<4x1xf32>
// CHECK:   arith.divf
// CHECK: tile.map {{.*}} -> tensor<4x8xf32>
// CHECK:   %[[EMPTY:.*]] = arith.cmpf oeq, %{{.*}}, %[[ZERO]]
// CHECK:   arith.select %[[EMPTY]], %[[ZERO]]
tile.kernel "normalize" {
  %x, %total = "test.values"() : () -> (!tile, !row)
  %p = tile.normalize %x by %total : !tile, !row
}
