import os

import pytest

from tests.analysis.stores import answer, words
from tests.plugins.snakefiles import attempts, run

SNAKEFILE = """
    rule square:
        input: lambda _: f"{checkpoints.search.get().output[0]}/3.txt"
        output: "square.txt"
        shell: "cp {input} {output}"

    checkpoint search:
        input: "raw.txt"
        output: directory("hits")
        shell: "mkdir {output}; cp {input} {output}/3.txt"
"""


@pytest.mark.timeout(400)
def test_lineage_crosses_a_checkpoints_folder_and_tells_a_touch_from_an_edit(tmp_path):
    (tmp_path / "raw.txt").write_text("abc")
    assert run(tmp_path, SNAKEFILE, "-j", "1") == 0
    store, square = tmp_path / "store", tmp_path / "square.txt"
    for name in ("square.txt", "hits", "hits/3.txt"):
        assert [file["path"] for file in answer(store, "lineage", name)["inputs"]] == [str(tmp_path / "raw.txt")]

    # However long Snakemake took to touch it, here it took a second.
    touched_s = attempts(tmp_path, kind="square")[0]["output_files"][0]["mtime"].timestamp() + 1
    for text, is_edit in [("abc", False), ("xyz", True)]:
        square.write_text(text)
        os.utime(square, (touched_s, touched_s))
        assert ("has been changed since" in words(store, "lineage", square)) == is_edit
