"""Collectives, copies and matrix instructions in forms that the calibration kernels do not use."""

import numpy as np
import pytest
from nvrtc_compiler import ptx_of

FLOAT32 = 7
LANE = np.arange(32)


def run(driver, body, *arguments, parameters="int* out", threads=32, blocks=1, sm="80"):
    if sm == "90a" and driver.sm() != 90:
        pytest.skip("needs sm_90a")
    source = f"""#include "device.cuh"
        extern "C" __global__ void kernel({parameters}) {{
          const int me = threadIdx.x; {body} }}"""
    driver.run(driver.load(ptx_of(source, sm)), arguments, threads, blocks)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("__shfl_up_sync(~0U, me, 3, 8)", np.where(LANE % 8 >= 3, LANE - 3, LANE)),
        ("__shfl_down_sync(~0U, me, 5, 16)", np.where(LANE % 16 < 11, LANE + 5, LANE)),
        ("__shfl_sync(~0U, me, 6, 4)", LANE // 4 * 4 + 2),
        ("me < 8 ? __shfl_xor_sync(0xff, me, 7) : -1", np.where(LANE < 8, LANE ^ 7, -1)),
        ("__ballot_sync(~0U, me % 4 == 0)", 0x11111111),
        ("__all_sync(me < 16 ? 0xffff : 0xffff0000, me < 20)", LANE < 16),
        ("__any_sync(~0U, me == 9)", 1),
        ("__match_any_sync(~0U, me / 8)", (0xFF << LANE // 8 * 8).astype(np.int32)),
        ("__reduce_add_sync(~0U, me)", 496),
        ("__reduce_min_sync(~0U, 5 - me)", -26),
        ("__syncthreads_count(me % 3 == 0)", 11),
        ("__syncthreads_and(me < 31) + 2 * __syncthreads_or(me == 31)", 2),
    ],
)
def test_collective(driver, expression, expected):
    out = driver.empty(32, np.int32)
    run(driver, f"out[me] = {expression};", out)
    np.testing.assert_array_equal(out.read(), expected)


def test_lanes_meet_at_different_syncwarps(driver):
    body = """__shared__ volatile int flag;  __shared__ int slots[32];
        if (me % 2) { slots[me] = me; __syncwarp(); flag = 1; }
        else { flag = 2; __syncwarp(); out[me / 2] = slots[me + 1]; }"""
    out = driver.empty(16, np.int32)
    run(driver, body, out)
    np.testing.assert_array_equal(out.read(), LANE[1::2])


def test_atomics_and_a_chain_of_blocks(driver):
    """Each block waits for the one after it, so all must be resident at once."""
    body = """atomicAdd((float*)out, 0.5f); atomicMax(out + 1, me); atomicCAS(out + 2, 0, 9);
        if (me) return;
        while (atomicAdd(out + 3, 0) != gridDim.x - 1 - blockIdx.x) __nanosleep(20);
        atomicAdd(out + 3, 1);"""
    out = driver.upload(np.zeros(4, np.int32))
    run(driver, body, out, blocks=4)
    assert out.read().tolist() == [np.float32(64).view(np.int32), 31, 9, 4]


def test_stmatrix_transposes(driver):
    body = """__shared__ alignas(16) short rows[16][8];
        asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};"
          :: "r"(sharedAddress(rows[me % 16])), "r"(0x20002 * me + 0x10000),
             "r"(0x20002 * me + 0x410040) : "memory");
        __syncwarp();
        for (int i = me; i < 128; i += 32) out[i] = rows[i / 8][i % 8];"""
    out = driver.empty((2, 8, 8), np.int32)
    run(driver, body, out, sm="90a")
    np.testing.assert_array_equal(out.read(), np.arange(128).reshape(2, 8, 8).transpose(0, 2, 1))


def test_cp_async_zero_fills_and_signals_an_mbarrier(driver):
    body = """__shared__ alignas(16) int tile[128];  __shared__ u64 landed;
        if (me == 0) init(&landed, 32);
        __syncthreads();
        if (me < 32) {
          copyAsync(tile + 4 * me, out + 4 * me, 4 * (me % 5));
          asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];"
                       :: "r"(sharedAddress(&landed)) : "memory");
        }
        wait(&landed, 0);
        out[me] = tile[me];"""
    out, i = driver.upload(np.arange(1, 129, dtype=np.int32)), np.arange(128)
    run(driver, body, out, threads=128, sm="90a")
    np.testing.assert_array_equal(out.read(), np.where(i % 4 < i // 4 % 5, i + 1, 0))


BULK_LOAD = """__shared__ alignas(128) float tile[256];  __shared__ u64 landed;
    init(&landed, 1); initFence(); expectBytes(&landed, sizeof(tile));
    const u32 at = sharedAddress(tile), barrier = sharedAddress(&landed);"""
BULK_END = 'PTX("cp.async.bulk.commit_group;"); waitForStores();'


def test_bulk_copy_and_reduce_from_many_blocks(driver):
    body = f"""{BULK_LOAD}
        asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
          " [%0], [%1], 1024, [%2];" :: "r"(at), "l"(in), "r"(barrier) : "memory");
        wait(&landed, 0);
        asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], 1024;"
          :: "l"(out), "r"(at) : "memory");
        {BULK_END}"""
    values = np.arange(256, dtype=np.float32)
    buffers = driver.upload(values), driver.upload(values)
    run(driver, body, *buffers, parameters="float* out, float* in", threads=1, blocks=9, sm="90a")
    np.testing.assert_array_equal(buffers[0].read(), 10 * values)


def test_rank_five_boxes_fill_and_clip(driver):
    if driver.sm() != 90:
        pytest.skip("needs sm_90a")
    body = f"""{BULK_LOAD}
        asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
          " [%0], [%1, {{-4, -1, 1, 0, 2}}], [%2];" :: "r"(at), "l"(&in), "r"(barrier) : "memory");
        wait(&landed, 0);
        asm volatile("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group"
          " [%0, {{0, 0, 0, 1, 0}}], [%1];" :: "l"(&out), "r"(at) : "memory");
        {BULK_END}"""
    source = np.arange(3 * 2 * 3 * 5 * 8, dtype=np.float32).reshape(3, 2, 3, 5, 8)
    target, box = np.full((2, 2, 2, 3, 8), -1, np.float32), [2, 2, 2, 4, 8]
    out = driver.upload(target)
    maps = [driver.tensor_map(x, FLOAT32, box) for x in (out, driver.upload(source))]
    parameters = "const __grid_constant__ TensorMap out, const __grid_constant__ TensorMap in"
    run(driver, body, *maps, parameters=parameters, threads=1, sm="90a")
    tile = np.pad(source, [(0, 1), (0, 0), (0, 0), (1, 0), (4, 0)])[2:4, :2, 1:3, :4, :8]
    target[:, 1:] = tile[:, :1, :, :3]
    np.testing.assert_array_equal(out.read(), target)


def test_matrix_instructions_truncate(driver):
    """Each sum is 1 plus three quarters of a unit in the last place, which rounding would keep."""
    body = """float d[4] = {1, -1, 1, -1};
        const u32 tiny = me % 4 ? 0 : 0x0e00;  // 1.5 * 2^-12, at k = 0 and 8
        mma(d, tiny, me / 4 % 2 ? 0x8800 : 0x0800);          // 2^-13, with the sign of d
        out[me] = d[0]; out[32 + me] = d[1];"""
    out = driver.empty((2, 32), np.float32)
    run(driver, body, out, parameters="float* out")
    assert out.read().tolist() == [[1] * 32, [-1] * 32]


@pytest.mark.parametrize("n", [8, 80, 176, 256])
def test_wgmma_of_any_width_with_negated_a(driver, n):
    registers = ", ".join(f"%{i}" for i in range(n // 2))
    outputs = ", ".join(f'"=f"(d[{i}])' for i in range(n // 2))
    body = f"""__shared__ alignas(1024) short tile[64 + {n}][64];
        for (int i = me; i < 64 * (64 + {n}); i += 128)
          tile[i / 64][i % 64 ^ i / 64 % 8 * 8] = in[i];
        proxyFence(); __syncthreads();
        float d[{n // 2}];
        asm volatile("wgmma.fence.sync.aligned;"
          "wgmma.mma_async.sync.aligned.m64n{n}k16.f32.f16.f16 {{{registers}}},"
          " %{n // 2}, %{n // 2 + 1}, 0, -1, 1, 0, 0;"
          "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
          : {outputs} : "l"(descriptor(tile[0] + 16)), "l"(descriptor(tile[64] + 16)) : "memory");
        for (int r = 0; r < {n // 2}; ++r)
          out[(me / 32 * 16 + me % 32 / 4 + r / 2 % 2 * 8) * {n} + r / 4 * 8 + me % 4 * 2 + r % 2]
            = d[r];"""
    values = np.random.default_rng(n).integers(-3, 4, (64 + n, 64)).astype(np.float16)
    out = driver.empty((64, n), np.float32)
    arguments = out, driver.upload(values)
    run(driver, body, *arguments, parameters="float* out, short* in", threads=128, sm="90a")
    np.testing.assert_array_equal(out.read(), -values[:64, 16:32] @ values[64:, 16:32].T)
