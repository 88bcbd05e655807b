// RUN: %opt %s --verify-diagnostics

tile.kernel "k" {
  %x, %n = "test.values"() : () -> (i64, i32)
  // expected-error @+1 {{needs one i32 index for each extent}}
  tile.grid (%n, %n) {
  ^bb0(%only: i32):
  }
}

// -----

tile.kernel "k" {
  %x, %n = "test.values"() : () -> (i64, i32)
  // expected-error @+1 {{needs at least two dims}}
  %view = tile.view %x sizes [%n] strides [%x] : !tile.view<f32>
}

// -----

%view, %n = "test.values"() : () -> (!tile.view<f32>, i32)
// expected-error @+1 {{needs a view made by tile.view}}
%a = tile.load %view[%n, %n] : !tile.view<f32> -> tensor<4x4xf32>

// -----

tile.kernel "k" {
  %x, %n = "test.values"() : () -> (i64, i32)
  %view = tile.view %x sizes [%n, %n] strides [%x, %x] : !tile.view<f32>
  // expected-error @+1 {{has 3 indices for a view of 2 dims}}
  %a = tile.load %view[%n, %n, %n] : !tile.view<f32> -> tensor<4x4xf32>
}

// -----

tile.kernel "k" {
  %x, %n = "test.values"() : () -> (i64, i32)
  %view = tile.view %x sizes [%n, %n] strides [%x, %x] : !tile.view<f32>
  // expected-error @+1 {{cannot hold a view's 'f32' as 'f16'}}
  %a = tile.load %view[%n, %n] : !tile.view<f32> -> tensor<4x4xf16>
}

// -----

%x = "test.values"() : () -> f32
// expected-error @+1 {{must be a tile of two static dims}}
%a = tile.splat %x : tensor<4x?xf32>

// -----

%a = "test.values"() : () -> tensor<4x8xf32>
// expected-error @+1 {{sums over 8 elements on the left but 4 on the right}}
%c = tile.dot %a, %a : (tensor<4x8xf32>, tensor<4x8xf32>) -> tensor<4x8xf32>

// -----

%a, %b = "test.values"() : () -> (tensor<4x4xf32>, tensor<4x4xf16>)
// expected-error @+1 {{multiplies 'f32' by 'f16'}}
%c = tile.dot %a, %b : (tensor<4x4xf32>, tensor<4x4xf16>) -> tensor<4x4xf32>

// -----

%a = "test.values"() : () -> tensor<4x8xf16>
// expected-error @+1 {{must accumulate in 'tensor<4x4xf32>'}}
%c = tile.dot %a, %a transposed : (tensor<4x8xf16>, tensor<4x8xf16>) -> tensor<4x4xf16>

// -----

%a = "test.values"() : () -> tensor<4x4xf64>
// expected-error @+1 {{rounds f32 to f16 or bf16}}
%b = tile.truncf %a : tensor<4x4xf64> -> tensor<4x4xf32>

// -----

%a, %x = "test.values"() : () -> (tensor<4x4xf32>, f32)
// expected-error @+1 {{needs one region argument for each input, of its element type}}
%b = tile.map %a : (tensor<4x4xf32>) -> tensor<4x4xf32> {
  tile.yield %x : f32
}

// -----

%a = "test.values"() : () -> tensor<4x2xf32>
// expected-error @+1 {{cannot broadcast 'tensor<4x2xf32>' to 'tensor<4x4xf32>'}}
%b = tile.map %a : (tensor<4x2xf32>) -> tensor<4x4xf32> {
^bb0(%x: f32):
  tile.yield %x : f32
}

// -----

%a, %x = "test.values"() : () -> (tensor<4x4xf32>, f32)
// expected-error @+1 {{must yield 'i1'}}
%b = tile.mask %a : tensor<4x4xf32> {
  tile.yield %x : f32
}

// -----

%a, %b = "test.values"() : () -> (tensor<4x8xf32>, tensor<1x8xf32>)
// expected-error @+1 {{needs one value a row, 'tensor<4x1xf32>', not 'tensor<1x8xf32>'}}
%c = tile.row_sum %a, %b : tensor<4x8xf32> -> tensor<1x8xf32>
