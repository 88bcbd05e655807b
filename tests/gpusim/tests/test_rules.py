"""Each kind of report, on a kernel that is broken in that way and on its correct twin."""

import ctypes as c
import re

import numpy as np
import pytest
from cuda_driver import CudaError
from nvrtc_compiler import ptx_of
from simulator import FLOAT16, FLOAT32, HERE, SWIZZLE_128, Simulator, read_lines

SOURCE = (HERE / "broken_kernels.cu").read_text()
SEEDS = range(4)

# kernel: the rules that may be reported, the instruction that is blamed, and part of the reason.
REPORTS = {
    "global_overrun": ("out-of-bounds", "ld.global", "offset 4096 of the 4096-byte allocation"),
    "shared_overrun": ("out-of-bounds", "st.shared", "the block has"),
    "local_overrun": ("out-of-bounds", "ld.local", "offset 32 of 32 bytes of local memory"),
    "copy_overrun": ("out-of-bounds", "cp.async", "no 4 bytes"),
    "misaligned_vector": ("misaligned", "ld.global", "not a multiple of 16"),
    "misaligned_coordinate": ("misaligned", "cp.async.bulk", "inner coordinate 4"),
    "unwritten_global": ("uninitialised", "st.global", "memory read at line"),
    "unwritten_shared_decides_branch": ("uninitialised", "bra", "guard predicate"),
    "unwritten_half_word": ("uninitialised", "st.global", "memory read at line"),
    "unwritten_matrix_columns": ("uninitialised", "st.global", "memory read at line"),
    "unwritten_wgmma_row": ("uninitialised", "st.global", "memory read at line"),
    "unwritten_atomic": ("uninitialised", "atom|red", "atomic operation"),
    "unwritten_tile_stored": ("uninitialised", "cp.async.bulk", "stores uninitialised bytes"),
    "read_races_write": ("race", "(ld|st).shared", "not ordered after the (read|write)"),
    "writes_race": ("race", "st.shared", "not ordered after the write"),
    "lanes_race": ("race", "ld.shared", "not ordered after the write"),
    "wait_covers_one_thread": ("race", "ld.shared", "the cp.async write"),
    "arrival_covers_one_lane": ("race", "ld.shared", r"the write at line \d+ \(thread 1\)"),
    "copy_not_awaited": ("in-flight", "ld.shared", "before any wait for the cp.async write"),
    "load_not_awaited": ("in-flight", "ld.shared", "before any wait for the bulk-copy write"),
    "exit_during_load": ("in-flight", "cp.async.bulk", "the block exits"),
    "store_source_overwritten": ("in-flight", "st.shared", "the bulk-copy read"),
    "exit_during_store": ("in-flight", "cp.async.bulk", "the block exits"),
    "accumulator_read_early": ("in-flight", "cvt", "reads an accumulator"),
    "a_register_written_early": ("in-flight", "add", "writes an A register"),
    "operand_overwritten_early": ("in-flight|race", "st.shared", "the wgmma read"),
    "accumulator_scaled_without_fence": ("wgmma-fence", "wgmma.mma_async", "accumulators"),
    "new_accumulators_without_fence": ("wgmma-fence", "wgmma.mma_async", "the last wait"),
    "write_then_wgmma": ("proxy-fence", "wgmma.mma_async", "between the write"),
    "copy_then_wgmma": ("proxy-fence", "wgmma.mma_async", "between the cp.async write"),
    "read_then_load": ("proxy-fence", "cp.async.bulk", "between the read"),
    "init_then_load": ("proxy-fence", "cp.async.bulk", "fence.mbarrier_init"),
    "used_before_init": ("mbarrier", "mbarrier.arrive", "initialis"),
    "too_many_arrivals": ("mbarrier", "mbarrier.arrive", "3 arrive"),
    "phase_never_observed": ("mbarrier", "mbarrier.arrive", "before any wait has seen"),
    "bytes_reused_without_inval": ("mbarrier", "st.shared", "needs an mbarrier.inval"),
    "barrier_counts_differ": ("barrier", "bar.sync", "is waiting for"),
    "arrives_twice": ("barrier", "bar.arrive", "again"),
    "pool_too_small": ("setmaxnreg", "setmaxnreg.inc", "never has enough"),
    "decrease_raises": ("setmaxnreg", "setmaxnreg.dec", "from 168 registers to 176"),
    "entry_count_unknown": ("setmaxnreg", "setmaxnreg.dec", "ptxas ignores it"),
    "mask_omits_lane": ("divergence", "shfl", "omits this lane"),
    "mma_after_exit": ("divergence", "mma", "lanes 0xffff0000"),
    "descriptors_differ": ("divergence", "wgmma.mma_async", "other descriptors"),
    "too_many_bytes_expected": ("deadlock", "mbarrier.try_wait", "0 of 1 arrivals and 16 bytes"),
    "barrier_never_fills": ("deadlock", "bar.sync", "every warp waits"),
    "endless_loop": ("deadlock", "", "still runs after"),
    "map_in_shared_memory": ("illegal-operand", "cp.async.bulk", "__grid_constant__"),
    "traps": ("trap", "trap", "thread 77"),
}


def run(gpu, name, broken):
    ptx = ptx_of(SOURCE, "90a", f"-DBROKEN={int(broken)}")
    tensor = gpu.start().upload(np.zeros((64, 128), np.float16))
    arguments = [
        gpu.empty(1024, np.int32),
        gpu.upload(np.arange(1024, dtype=np.int32)),
        gpu.tensor_map(tensor, FLOAT16, [64, 64], SWIZZLE_128),
    ]
    threads = 384 if REPORTS[name][0] == "setmaxnreg" else 128
    gpu.run(gpu.load(ptx, name), arguments, threads, shared=8192 + 64)


def test_every_kernel_has_an_expectation():
    assert set(re.findall(r"^\w*KERNEL\((\w+)", SOURCE, re.M)) == set(REPORTS)


@pytest.mark.parametrize("name", REPORTS)
def test_only_the_broken_twin_is_reported(name):
    rule, opcode, reason = REPORTS[name]
    lines = ptx_of(SOURCE, "90a", "-DBROKEN=1").splitlines()
    for seed in SEEDS:
        run(Simulator(seed=seed), name, broken=False)
        gpu = Simulator(seed=seed, maxInstructions=100_000)
        with pytest.raises(CudaError):
            run(gpu, name, broken=True)
        assert re.match(f"gpusim: ({rule}): ", gpu.message), gpu.message
        assert re.search(reason, gpu.message), gpu.message
        place = re.search(
            rf"kernel {name}, block \(0, 0, 0\), thread \d+, PTX line (\d+)", gpu.message
        )
        assert re.search(opcode, lines[int(place.group(1)) - 1]), gpu.message


@pytest.mark.parametrize(
    ("name", "exemption"),
    [
        ("copy_then_wgmma", "cp-async-proxy-fence"),
        ("read_then_load", "read-proxy-fence"),
        ("init_then_load", "mbarrier-init-fence"),
        ("phase_never_observed", "unobserved-phase"),
    ],
)
def test_an_exemption_waives_only_its_rule(name, exemption):
    run(Simulator(allow=[exemption]), name, broken=True)
    with pytest.raises(CudaError):
        run(Simulator(allow=[exemption]), "write_then_wgmma", broken=True)


def test_a_waiter_that_falls_two_phases_behind_is_reported():
    """Thread 0 ends two phases with no regard for warp 1, so some orders strand that warp."""
    source = """#include "device.cuh"
        extern "C" __global__ void kernel() {
          __shared__ u64 flag;
          if (threadIdx.x == 0) init(&flag, 1);
          __syncthreads();
          if (threadIdx.x == 0) { arrive(&flag); wait(&flag, 0); arrive(&flag); }
          if (threadIdx.x >= 32) wait(&flag, 0);
        }"""
    messages = []
    for seed in range(16):
        gpu = Simulator(seed=seed).start()
        try:
            gpu.run(gpu.load(ptx_of(source)), [], 64)
        except CudaError:
            messages.append(gpu.message)
    assert any("misses its parity" in message for message in messages)
    assert any("deadlock" in message for message in messages)


def run_ring(gpu):
    tiles, steps = 5, 3
    random = np.random.default_rng(0)
    a = random.integers(-2, 3, (128 * tiles - 30, 64 * steps)).astype(np.float16)
    b = random.integers(-2, 3, (8, 64 * steps)).astype(np.float16)
    out = gpu.start().empty((len(a), 8), np.float32)
    maps = [
        gpu.tensor_map(gpu.upload(a), FLOAT16, [64, 64], SWIZZLE_128),
        gpu.tensor_map(gpu.upload(b), FLOAT16, [8, 64], SWIZZLE_128),
        gpu.tensor_map(out, FLOAT32, [64, 8]),
    ]
    function = gpu.load(ptx_of((HERE / "ring.cu").read_text()))
    gpu.run(function, [*maps, c.c_int(tiles), c.c_int(steps)], 384, blocks=2)
    np.testing.assert_array_equal(out.read(), a.astype(np.float32) @ b.T)


def test_a_warp_specialised_ring_draws_no_false_alarm():
    for seed in range(50):
        run_ring(Simulator(seed=seed))


def test_the_ring_needs_its_waits_fences_and_barriers(tmp_path):
    listing = tmp_path / "sync.jsonl"
    run_ring(Simulator(syncListFile=str(listing)))
    survivors = []
    for entry in read_lines(listing):
        try:
            for seed in SEEDS:
                run_ring(Simulator(dropSync=entry["index"], seed=seed))
            survivors.append(entry["text"])
        except CudaError:
            pass
    assert len(read_lines(listing)) == 13
    assert not survivors
