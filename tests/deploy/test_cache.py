"""`attnc cache`, and many processes on one cache."""

import os

SPEC = {"dtype": "f32", "heads": 1, "q_len": 1, "kv_len": 9, "head_dim": 4}


def fill(machine, *head_dims):
    specs = [machine.spec(SPEC | {"head_dim": dim}, f"{dim}.json") for dim in head_dims]
    machine.run("attnc", "bench", *specs, "--seconds=0")


def test_sixteen_processes_start_on_a_cold_cache(cold):
    program = (
        "import attnc, numpy as np; x = np.ones((1, 4)); print(attnc.attention(x, x, x).sum())"
    )
    for child in [cold.start("python", "-c", program) for _ in range(16)]:
        assert child.communicate() == ("4.0\n", "")
    (entry,) = cold.report("cache", "list")
    assert entry["problem"] is None
    assert [str(path) for path in cold.cache.iterdir()] == [entry["path"]]


def test_verify_finds_damage_and_prune_removes_only_what_is_attncs(cold):
    assert cold.report("cache", "list") == []
    fill(cold, 1, 2, 3)
    entries = cold.report("cache", "list")
    assert all(entry["current"] and "cpu f32 forward" in entry["kernel"] for entry in entries)
    assert "0 entries of 3" in cold.run("attnc", "cache", "verify").stdout

    damaged = entries[1]["path"]
    os.truncate(damaged, 100)
    assert [entry["path"] for entry in cold.report("cache", "verify", status=1)] == [damaged]
    assert [entry["path"] for entry in cold.report("cache", "prune")] == [damaged]

    foreign = [cold.cache / name for name in ("notes.kernel", "record.json", "0" * 64)]
    for path in foreign:
        path.write_text("mine")
    link = cold.cache / ("1" * 64 + ".kernel")
    link.symlink_to(foreign[0])
    assert len(cold.report("cache", "prune", "--limit=0")) == 2
    assert set(cold.cache.iterdir()) == {*foreign, link}


def test_listing_does_not_count_as_use(cold):
    fill(cold, 1)
    (path,) = cold.cache.iterdir()
    os.utime(path, (1000, 1000))
    for _ in range(2):
        assert cold.report("cache", "list")[0]["last_used"] == 1000
