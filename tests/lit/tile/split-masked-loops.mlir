// RUN: %opt %s --split-masked-loops --canonicalize-if | FileCheck %s

// The limit is clamped to the bounds, and the second loop carries on from the first.
// CHECK-LABEL: "split"
// CHECK: %[[AT_MOST:.*]] = arith.minsi %limit, %end
// CHECK: %[[MIDDLE:.*]] = arith.maxsi %[[AT_MOST]], %begin
// CHECK: %[[FIRST:.*]] = scf.for %{{.*}} = %begin to %[[MIDDLE]]
// CHECK-NEXT: "test.early"
// CHECK-NEXT: scf.yield
// CHECK: %[[SECOND:.*]] = scf.for %{{.*}} = %[[MIDDLE]] to %end {{.*}} = %[[FIRST]])
// CHECK-NEXT: "test.late"
// CHECK-NEXT: scf.yield
// CHECK: "test.use"(%[[SECOND]])
tile.kernel "split" {
  %begin = tile.parameter "begin" : i32
  %end = tile.parameter "end" : i32
  %limit = tile.parameter "limit" : i32
  %c1 = arith.constant 1 : i32
  %result = scf.for %t = %begin to %end step %c1 iter_args(%x = %c1) -> i32 : i32 {
    %isEarly = arith.cmpi slt, %t, %limit : i32
    %next = scf.if %isEarly -> i32 {
      %early = "test.early"(%x) : (i32) -> i32
      scf.yield %early : i32
    } else {
      %late = "test.late"(%x) : (i32) -> i32
      scf.yield %late : i32
    }
    scf.yield %next : i32
  }
  "test.use"(%result) : (i32) -> ()
}

// A limit that changes from step to step is no place to split.
// CHECK-LABEL: "moving_limit"
// CHECK: scf.for
// CHECK: scf.if
// CHECK-NOT: scf.for
tile.kernel "moving_limit" {
  %begin, %end = "test.values"() : () -> (i32, i32)
  %c1 = arith.constant 1 : i32
  %result = scf.for %t = %begin to %end step %c1 iter_args(%x = %c1) -> i32 : i32 {
    %isEarly = arith.cmpi slt, %t, %x : i32
    %next = scf.if %isEarly -> i32 {
      %early = "test.early"(%x) : (i32) -> i32
      scf.yield %early : i32
    } else {
      scf.yield %x : i32
    }
    scf.yield %next : i32
  }
  "test.use"(%result) : (i32) -> ()
}
