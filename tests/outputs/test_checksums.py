import os

import pytest
import xxhash

import daqmill
from daqmill.outputs.checksums import PartChecksums


@pytest.mark.parametrize("change", ["none", "footer", "header", "other file"])
def test_the_checksum_of_a_followed_part_is_that_of_the_final_file(tmp_path, change):
    growing, checksums = tmp_path / "growing", PartChecksums()
    growing.write_bytes(content := os.urandom(3_000_000))
    for size in (0, 7, 300, 2_500_000):
        checksums.follow(growing, size)
    final = tmp_path / "final" if change == "other file" else growing
    content = {
        "none": content,
        "footer": content + b"footer",
        "header": content[:200] + b"header" + content[206:],
        "other file": content[:1000] + content[2000:],
    }[change]
    final.write_bytes(content)
    assert checksums.finish(growing, final) == xxhash.xxh3_128_hexdigest(content)


@pytest.mark.parametrize("taps", [1, 2])
def test_the_summary_has_the_checksum_of_every_data_file(tmp_path, taps):
    formats = ("parquet", "arrow", "root", "lmd")
    run = daqmill.run(
        {
            "output": tmp_path,
            "replicas": {"tap": taps},
            "build": {"by": "number", "slice_size": "2 MB"},
            "sources": {"a": {"format": "simulator", "events": 100_000}},
            "outputs": {name: {"format": name, "max_size": "5 MB"} for name in formats},
            "histograms": {"ids": {"x": "fragments.id", "range": [0, 4]}},
        }
    )
    stored = {p.name: p.read_bytes() for p in run.folder.iterdir() if p.suffix[1:] in formats}
    assert len(stored) > 2 * len(formats) and "histograms.root" in stored
    assert run.summary["files"] == {
        name: {"size": len(content), "xxh128": xxhash.xxh3_128_hexdigest(content)}
        for name, content in stored.items()
    }
