"""The manual's code, the examples and the benchmark, run as a user would."""

import gzip
import re
import runpy
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from support import DATA, ROOT

PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_manual_runs(page):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    assert any("assert" in block for block in blocks)
    exec(compile("\n".join(blocks), page, "exec"), {"__name__": __name__})


@pytest.fixture
def example(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_a_layer_trains_in_flax(example):
    pytest.importorskip("flax.nnx", exc_type=ImportError)
    first, last, strength = map(float, re.findall(r"\d+\.\d+", example("flax_layer.py")))
    assert last < 0.9 * first and abs(np.log(strength)) > 0.1


def in_a_new_process(*arguments):
    return subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, check=True, capture_output=True, text=True
    ).stdout


def numbers(pattern, text):
    return [
        float(found.replace(",", "")) for found in re.findall(pattern + r" *([-\d.e]*\d)", text)
    ]


@pytest.mark.skipif(not DATA.exists(), reason="needs the pasilla counts")
@pytest.mark.exhaustive
def test_count_table_on_pasilla(example):
    out = example("count_table.py", DATA / "pasilla_gene_counts.tsv", DATA / "pasilla_samples.csv")
    assert "14,599 genes" in out
    assert " 0 NOT_CONVERGED" in out
    assert "FBgn0025111" in out


@pytest.mark.exhaustive
def test_count_table_recovers_a_simulation(example, tmp_path):
    out = example("count_table.py", "--output", tmp_path / "a.csv", "--plot", tmp_path / "a.png")
    assert len(pd.read_csv(tmp_path / "a.csv")) == 20_000
    assert (tmp_path / "a.png").exists()
    assert numbers("that are false:", out)[0] < 7
    assert numbers("true changes:", out)[0] > 0.95
    assert 94 < numbers("hold the truth:", out)[0] < 96


@pytest.fixture
def read_tables(tmp_path):
    read = runpy.run_path(str(ROOT / "examples/count_table.py"))["read"]

    def from_text(counts, samples="sample,condition\nb,on\na,off\n"):
        for name, text in (("counts", counts), ("samples", samples)):
            (tmp_path / name).write_text(text, "utf-8")
        return read(tmp_path / "counts", tmp_path / "samples")

    return from_text


@pytest.mark.parametrize(
    "text",
    [
        "gene,a,b\nNA,1,2\n007,3,\nTotal,4,2\n",
        "gene\ta\tb\nNA\t1\t2\n007\t3\tNA\n",
        "\ufeffgene;b;a\r\nNA;2;1\r\n;;\r\n007;;3\r\n",
        '"","length","b","a"\n"NA",900,2,1\n"007",800, NA ,3.0\n',
        '"b" "a"\n"NA" 2 1\n"007" NA 3\n',
        "a\tb\nNA\t1\t2\n007\t3\tNA\n",
        '"","gene","a","b"\n"1","NA",1,2\n"2","007",3,NA\n',
        "gene,a,b\nNA,1,2,\n007,3,,\n",
        "# Made from a table\n#gene\ta\tb\nNA\t1\t2\n007\t3\tNA\n",
        '# Program:featureCounts v2.0.6; Command:"featureCounts" "-o" "a,b"\n'
        "Geneid\tChr\tStrand\tLength\tout/a.bam\tout/b.bam\n"
        "NA\t1;1\t+;+\t90\t1\t2\n007\t2;2\t-;-\t80\t3\tNA\n",
        "\ta\tb\nNA\t1\t2\n007\t3\tNA\n__no_feature\t90\t80\n__ambiguous\t0\t5\n",
        "gene,a,b\nN_unmapped,5,5\nNA,1,2\n007,3,\nTotal,9,7\n",
    ],
)
def test_count_tables_as_people_save_them(read_tables, text):
    counts, samples = read_tables(text)
    pd.testing.assert_frame_equal(
        counts,
        pd.DataFrame([[1.0, 2], [3, np.nan]], ["NA", "007"], ["a", "b"]),
        check_index_type=False,
        check_column_type=False,
    )
    assert samples["condition"].tolist() == ["off", "on"]


def test_gzipped_tables_from_r_give_results_in_which_names_stay_text(tmp_path):
    program = runpy.run_path(str(ROOT / "examples/count_table.py"))
    table = b'"a" "b"\n"=1+1" 1 2\n"@x" 3 4\n"HLA-A #1" 9 9\n'
    (tmp_path / "counts.txt.gz").write_bytes(gzip.compress(table))
    (tmp_path / "samples.txt").write_text('"condition"\n"a" "off"\n"b" "on"\n')
    counts, samples = program["read"](tmp_path / "counts.txt.gz", tmp_path / "samples.txt")
    assert samples["condition"].tolist() == ["off", "on"]
    program["write"](counts.assign(p=counts.a), tmp_path / "results.csv")
    written = pd.read_csv(tmp_path / "results.csv", index_col=0)
    assert written["b"].to_dict() == {"'=1+1": 2, "'@x": 4, "HLA-A #1": 9}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gene,a,c\ng,1,2\n", r"no column for the samples \['b'\]"),
        ("gene,a,b,a\ng,1,2,3\n", "repeated or empty: 'a'"),
        ("gene,a,b\ng,1,2,3\nh,2,2,4\n", "a column without a name"),
        ("a,b,c\ng,1,2\nh,2,2\ni,1,000,2\n", "repeated or empty: ''"),
        ("gene;a;b\ng;6.205;2\n", "'6.205' .* --fractional"),
        ("gene;a;b\ng;1,5;2\n", r"'1,5' \(gene g, sample a\)"),
    ],
)
def test_an_ambiguous_count_table_is_refused(read_tables, text, message):
    with pytest.raises(ValueError, match=message):
        read_tables(text)


@pytest.mark.exhaustive
@pytest.mark.xdist_group("few-shot")
@pytest.mark.parametrize("tasks", ["counts", "classes"])
def test_learned_features_beat_raw_ones(example, tasks):
    raw, learned = numbers("features:", example("few_shot.py", "--steps", 200, "--tasks", tasks))
    assert learned < 0.8 * raw


@pytest.mark.xdist_group("few-shot")
@pytest.mark.exhaustive
def test_tuned_penalties_beat_a_single_one(example):
    single, tuned = numbers("test deviance", example("tune_penalties.py"))
    assert tuned < 0.8 * single


@pytest.mark.exhaustive
def test_new_families_recover_their_coefficients(example):
    out = example("new_families.py")
    assert out.count("No problem found") == 2
    assert max(numbers("furthest from the truth by", out)) < 3


@pytest.mark.exhaustive
def test_the_scan_finds_its_planted_variants(example):
    assert "3 of the 3 planted variants, and 0 others" in example("variant_scan.py")


@pytest.mark.exhaustive
def test_each_neuron_gains_from_its_own_strength(example, tmp_path):
    out = example("neurons.py", "--neurons", 20, "--plot", tmp_path / "a.png")
    own, common, none = numbers("deviance", out)
    assert own <= common < none


@pytest.mark.exhaustive
@pytest.mark.xdist_group("processes")
def test_two_processes_over_loopback():
    out = in_a_new_process("examples/multi_host.py", "--local", "2")
    assert out.count("of 4 devices") == 2
    assert len(gaps := numbers("differ by", out)) == 4
    assert max(gaps) < 1e-9


@pytest.mark.exhaustive
def test_the_doctor_visits_report(example, tmp_path):
    out = example("doctor_visits.py", "--plots", tmp_path)
    assert "20,190 used" in out
    assert (tmp_path / "effects.png").exists()


@pytest.mark.exhaustive
@pytest.mark.xdist_group("processes")
def test_influence_matches_refits():
    assert numbers("nudged weight:", in_a_new_process("examples/influence.py"))[0] < 1e-7


@pytest.mark.exhaustive
@pytest.mark.xdist_group("processes")
def test_the_benchmark_checks_its_answers():
    out = in_a_new_process(
        "benchmarks/run.py", "--only", "nb", "--scale", "0.001", "--repeats", "1"
    )
    assert out.count(" se\n") >= 2


@pytest.mark.exhaustive
@pytest.mark.xdist_group("processes")
def test_the_benchmark_times_a_call_beside_its_baseline():
    out = in_a_new_process(
        "benchmarks/run.py", "--only", "normal", "--scale", "0.001", "--repeats", "1"
    )
    assert out.count("later") == 2 and "DISAGREES" not in out


@pytest.mark.exhaustive
@pytest.mark.xdist_group("processes")
def test_the_gpu_command_checks_and_records_its_jobs(tmp_path):
    options = "--platform cpu --small --seconds 900 --only plain-newton sparse-counts"
    in_a_new_process("benchmarks/gpu.py", tmp_path, *options.split())
    jobs = pd.read_json(tmp_path / "timings.jsonl", lines=True)
    assert jobs.job.tolist() == ["plain-newton", "sparse-counts"] and jobs.agrees.all()
