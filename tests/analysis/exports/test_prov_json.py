from datetime import UTC, datetime

from prov.model import ProvActivity, ProvAgent, ProvDocument, ProvEntity, ProvGeneration, ProvUsage

from gpuflow.analysis.exports import prov_json
from tests.analysis.stores import MB, attempt, file, invoke, write_eventful_run, write_run
from tests.web.snapshots import MARKUP


def exported(store):
    return ProvDocument.deserialize(content=invoke(store, "export", "--format", "prov").stdout, format="json")


def labelled(document, relation):
    def label(identifier):
        (record,) = document.get_record(identifier)
        return next(iter(record.get_attribute("gpuflow:attempt_id")), record.label)

    return {tuple(map(label, record.args[:2])) for record in document.get_records(relation)}


def test_prov_reads_the_graph_back(tmp_path):
    write_eventful_run(tmp_path, text=MARKUP)
    document = exported(tmp_path)
    counts = [len(list(document.get_records(sort))) for sort in (ProvActivity, ProvAgent, ProvEntity)]
    assert counts == [1 + 5, 2 + 1, 3 + 2 + 2 + 1]  # entities: results, files, code and the script
    keys = [f"('{MARKUP}-ab12', '{name}')" for name in "ab"]
    assert {("a", f"/in/{MARKUP}"), ("d", keys[0]), ("d", keys[1])} < labelled(document, ProvUsage)
    assert labelled(document, ProvGeneration) == {
        (keys[0], "a"),
        (keys[1], "b"),
        ("again", "d"),
        (f"/out/{MARKUP}", "d"),
    }

    (failed,) = document.get_record("run:attempt-e")
    assert failed.get_endTime() == datetime(2027, 1, 15, 8, 0, 8, tzinfo=UTC)
    assert failed.get_attribute("gpuflow:peak_bytes") == {120 * MB}
    assert failed.get_attribute("gpuflow:peak_method") == {"cupy_allocator"}
    assert not failed.get_attribute("gpuflow:energy_j")


def test_batches_join_into_the_same_document(tmp_path, monkeypatch):
    write_eventful_run(tmp_path)
    whole = exported(tmp_path)
    monkeypatch.setattr(prov_json, "BATCH_ROWS", 2)
    joined = exported(tmp_path)
    assert joined == whole and len(joined.records) == len(whole.records)


def test_a_file_that_was_touched_after_it_was_written_still_links_two_jobs(tmp_path):
    writer = attempt("a", output_files=[file("/mid", mtime=1)], extra={"snakemake_jobid": "1"})
    write_run(tmp_path, "r", [writer, attempt("b", start=3, end=4, input_files=[file("/mid", mtime=2)])])
    assert [entity.label for entity in exported(tmp_path).get_records(ProvEntity)].count("/mid") == 1
