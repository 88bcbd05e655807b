// RUN: %opt %s --linearize-grid --canonicalize-if | FileCheck %s --check-prefixes=CHECK,REVERSED
// RUN: %opt %s --set=mma_kind=wgmma --linearize-grid --canonicalize-if | FileCheck %s --check-prefixes=CHECK,PAIRED

// The last index runs fastest.
// CHECK-LABEL: "even"
// CHECK: tile.grid(%c24_i32) {
// CHECK-NEXT: ^bb0(%[[ITEM:.*]]: i32):
// CHECK-DAG: %[[ROW:.*]] = arith.remui %[[ITEM]], %c8_i32
// CHECK-DAG: %[[HEAD:.*]] = arith.divui %[[ITEM]], %c8_i32
// CHECK: "test.use"(%[[HEAD]], %[[ROW]])
tile.kernel "even" {
  %heads = arith.constant 3 : i32
  %rows = arith.constant 8 : i32
  tile.grid (%heads, %rows) {
  ^bb0(%head: i32, %row: i32):
    "test.use"(%head, %row) : (i32, i32) -> ()
  }
}

// The longest item is first. Persistent blocks get long and short in turn.
// CHECK-LABEL: "uneven"
// CHECK: ^bb0(%[[ITEM:.*]]: i32):
// REVERSED: %[[ROW:.*]] = arith.subi %c7_i32, %[[ITEM]]
// REVERSED: "test.use"(%[[ROW]])
// PAIRED-DAG: %[[ODD:.*]] = arith.remui %[[ITEM]], %c2_i32
// PAIRED-DAG: %[[IS_EVEN:.*]] = arith.cmpi eq, %[[ODD]], %c0_i32
// PAIRED-DAG: arith.subi %c7_i32,
// PAIRED: arith.select %[[IS_EVEN]]
tile.kernel "uneven" {
  %rows = arith.constant 8 : i32
  tile.grid (%rows) uneven {
  ^bb0(%row: i32):
    "test.use"(%row) : (i32) -> ()
  }
}
