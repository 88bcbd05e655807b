// RUN: %opt %s --set=mma_kind=mma_sync,consumer_warp_count=4 --schedule-tiles | FileCheck %s --check-prefix=ONE
// RUN: %opt %s --set=mma_kind=wgmma,consumer_warp_count=8 --schedule-tiles | FileCheck %s --check-prefix=PERSISTENT

// ONE: nv.launch %items blocks of 128
// ONE-NEXT: ^bb0(%[[BLOCK:.*]]: i32):
// ONE-NEXT: "test.use"(%[[BLOCK]])

// No more blocks than multiprocessors, each with a loop over its share.
// PERSISTENT: %[[BLOCKS:.*]] = arith.minsi %items, %units
// PERSISTENT: nv.launch %[[BLOCKS]] blocks of 256
// PERSISTENT: scf.for
// PERSISTENT-NOT: }
// PERSISTENT: "test.use"
tile.kernel "items" {
  %items = tile.parameter "items" : i32
  %ring = "test.value"() : () -> !nv.pipeline<tensor<64x64xf16>>
  tile.grid (%items) {
  ^bb0(%item: i32):
    "test.use"(%item) : (i32) -> ()
    nv.copy_async %ring[%item, %item] : !nv.pipeline<tensor<64x64xf16>>
  }
}
