// RUN: %opt %s --canonicalize-if | FileCheck %s --implicit-check-not=scf.if

// A branch that split-masked-loops has decided goes. Floats are not reassociated.
// CHECK: %[[X:.*]] = "test.value"
// CHECK: %[[ONCE:.*]] = arith.addf %[[X]]
// CHECK: %[[TWICE:.*]] = arith.addf %[[ONCE]]
// CHECK: "test.use"(%[[TWICE]])
tile.kernel "decided" {
  %x = "test.value"() : () -> f32
  %true = arith.constant true
  %one = arith.constant 1.0 : f32
  %chosen = scf.if %true -> f32 {
    %once = arith.addf %x, %one : f32
    %twice = arith.addf %once, %one : f32
    scf.yield %twice : f32
  } else {
    scf.yield %x : f32
  }
  "test.use"(%chosen) : (f32) -> ()
}
