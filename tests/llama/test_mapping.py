import mmap

import psutil

from app.llama.mapping import release_pages


def test_a_mapped_file_leaves_memory_and_still_reads_the_same(tmp_path):
    path, data = tmp_path / "a model.gguf", bytes(range(256)) * 4096
    path.write_bytes(data)

    def resident():
        return next(m.rss for m in psutil.Process().memory_maps() if m.path == str(path))

    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        assert (mapped[:], resident()) == (data, len(data))
        release_pages(str(path))
        assert resident() == 0
        assert mapped[:] == data
