import mmap

import gguf
import numpy as np
import psutil
import pytest

from app.llama.mapping import release_pages


def resident(path):
    return next(m.rss for m in psutil.Process().memory_maps() if m.path == str(path))


def test_a_mapped_file_leaves_memory_and_still_reads_the_same(tmp_path):
    path, data = tmp_path / "a model.gguf", bytes(range(256)) * 4096
    path.write_bytes(data)

    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        assert (mapped[:], resident(path)) == (data, len(data))
        release_pages(str(path))
        assert resident(path) == 0
        assert mapped[:] == data


# llama.cpp unmaps the start of the file.
@pytest.mark.parametrize("offset", [0, 3 * mmap.PAGESIZE])
def test_reading_the_norms_brings_no_other_weights_back(tmp_path, offset):
    path = tmp_path / "model.gguf"
    writer = gguf.GGUFWriter(path, "llama")
    for block in range(4):
        writer.add_tensor(f"norm{block}", np.ones(64, np.float32))
        writer.add_tensor(f"matrix{block}", np.ones((512, 256), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    starts = [tensor.data_offset for tensor in gguf.GGUFReader(path).tensors[::2]]
    norms = [start - offset for start in starts if start >= offset]

    with (
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ, offset=offset) as mapped,
    ):
        data = mapped[:]
        release_pages(str(path))
        assert all(mapped[at : at + 256] == data[at : at + 256] for at in norms)
        assert resident(path) <= (2 * len(norms) + 1) * mmap.PAGESIZE
