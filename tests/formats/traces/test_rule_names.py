import pytest

from gpuflow.formats.traces.rule_names import RuleNames


def names_of(folder, *files):
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return [RuleNames().of(folder / name) for name in files]


@pytest.mark.parametrize(
    ("layout", "rule"),
    [
        ("benchmarks/align/{}.tsv", "align"),
        ("benchmarks/align/{}/lane.tsv", "align"),
        ("benchmarks/{}/align.tsv", "align"),
        ("benchmarks/{}.bowtie2_align.txt", "bowtie2_align"),
        ("benchmarks/align_{}.txt", "align"),
        ("benchmarks/bwa/index/{}.txt", "bwa:index"),
        ("benchmarks/gatk/prep/fix/{}.txt", "gatk:prep:fix"),
        ("out/{}/align.benchmark.txt.gz", "align"),
        ("logs/align/{}.tsv", "align"),
        ("align/{}/benchmark.tsv", "align"),
    ],
)
def test_a_rule_is_never_named_after_a_sample(tmp_path, layout, rule):
    assert names_of(tmp_path, layout.format("SRR9"), layout.format("SRR10")) == [rule, rule]


def test_the_workflow_s_own_patterns_settle_it(tmp_path):
    (tmp_path / "workflow/rules").mkdir(parents=True)
    (tmp_path / "workflow/rules/map.smk").write_text("""
rule bwa_mem:
    benchmark:
        repeat("times/{tissue,[a-z]{4,5}}/map.tsv", 3)

rule any_step:
    benchmark: 'times/{tissue}/{step}.tsv'

rule:
    benchmark: "other/{tissue}.tsv"
""")
    files = "times/liver/map.tsv", "times/liver/sort.tsv", "other/sum.tsv"
    assert names_of(tmp_path, *files) == ["bwa_mem", "any_step", "sum"]
