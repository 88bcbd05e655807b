// RUN: %opt %s --specialize-masks --canonicalize-if | FileCheck %s

// Queries 20 to 27 see keys up to their own. Of 8 tiles of 4 keys, 0 to 4 are full, 5 and 6 are
// partial, and 7 is empty. So there are 7 steps, from tile 5, and the first 2 are masked.
// CHECK-LABEL: "causal"
// CHECK: scf.for %[[STEP:.*]] = %c0_i32 to %c7_i32
// CHECK:   %[[AHEAD:.*]] = arith.addi %[[STEP]], %c5_i32
// CHECK:   %[[WRAPPED:.*]] = arith.subi %[[AHEAD]], %c7_i32
// CHECK:   %[[TILE:.*]] = arith.select %{{.*}}, %[[AHEAD]], %[[WRAPPED]]
// CHECK:   %[[PARTIAL:.*]] = arith.cmpi slt, %[[STEP]], %c2_i32
// CHECK:   "test.logits"(%[[TILE]])
// CHECK:   scf.if %[[PARTIAL]]
// CHECK-NEXT: tile.mask
// CHECK: {tile.nonempty}
tile.kernel "causal" {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c8 = arith.constant 8 : i32
  %c20 = arith.constant 20 : i32
  scf.for %t = %c0 to %c8 step %c1 : i32 {
    %x = "test.logits"(%t) : (i32) -> tensor<8x4xf32>
    %masked = tile.mask %x : tensor<8x4xf32> {
      %c4 = arith.constant 4 : i32
      %row = tile.position 0
      %column = tile.position 1
      %j0 = arith.muli %t, %c4 : i32
      %j = arith.addi %j0, %column : i32
      %i = arith.addi %c20, %row : i32
      %keep = arith.cmpi sle, %j, %i : i32
      tile.yield %keep : i1
    }
    "test.use"(%masked) : (tensor<8x4xf32>) -> ()
  } {tile.skippable}
}

// The keys after the query: tiles 0 to 4 are empty, 5 and 6 are partial, and 7 is full.
// CHECK-LABEL: "ahead"
// CHECK: scf.for %[[STEP:.*]] = %c0_i32 to %c3_i32
// CHECK:   arith.cmpi slt, %[[STEP]], %c2_i32
// CHECK:   scf.if
tile.kernel "ahead" {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c8 = arith.constant 8 : i32
  %c20 = arith.constant 20 : i32
  scf.for %t = %c0 to %c8 step %c1 : i32 {
    %x = "test.logits"(%t) : (i32) -> tensor<8x4xf32>
    %masked = tile.mask %x : tensor<8x4xf32> {
      %c4 = arith.constant 4 : i32
      %row = tile.position 0
      %column = tile.position 1
      %j0 = arith.muli %t, %c4 : i32
      %j = arith.addi %j0, %column : i32
      %i = arith.addi %c20, %row : i32
      %keep = arith.cmpi sgt, %j, %i : i32
      tile.yield %keep : i1
    }
    "test.use"(%masked) : (tensor<8x4xf32>) -> ()
  } {tile.skippable}
}

// The corners of a tile say nothing of a remainder.
// CHECK-LABEL: "not_linear"
// CHECK: scf.for %{{.*}} = %c0_i32 to %c8_i32
// CHECK-NOT: scf.if
// CHECK: tile.mask
tile.kernel "not_linear" {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c8 = arith.constant 8 : i32
  %c20 = arith.constant 20 : i32
  scf.for %t = %c0 to %c8 step %c1 : i32 {
    %x = "test.logits"(%t) : (i32) -> tensor<8x4xf32>
    %masked = tile.mask %x : tensor<8x4xf32> {
      %c4 = arith.constant 4 : i32
      %row = tile.position 0
      %column = tile.position 1
      %j0 = arith.muli %t, %c4 : i32
      %j = arith.addi %j0, %column : i32
      %i = arith.addi %c20, %row : i32
      %rest = arith.remui %j, %c20 : i32
      %keep = arith.cmpi slt, %rest, %i : i32
      tile.yield %keep : i1
    }
    "test.use"(%masked) : (tensor<8x4xf32>) -> ()
  } {tile.skippable}
}

// Without `tile.skippable`, even an empty tile may matter.
// CHECK-LABEL: "not_skippable"
// CHECK: scf.for %{{.*}} = %c0_i32 to %c8_i32
// CHECK-NOT: scf.if
// CHECK: tile.mask
tile.kernel "not_skippable" {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c8 = arith.constant 8 : i32
  %c20 = arith.constant 20 : i32
  scf.for %t = %c0 to %c8 step %c1 : i32 {
    %x = "test.logits"(%t) : (i32) -> tensor<8x4xf32>
    %masked = tile.mask %x : tensor<8x4xf32> {
      %keep = arith.cmpi slt, %t, %c1 : i32
      tile.yield %keep : i1
    }
    "test.use"(%masked) : (tensor<8x4xf32>) -> ()
  }
}
