import pytest

from gpuflow.programs.kinds import features_from, read_command_line


def read(*argv, files=()):
    kind, fields = read_command_line(argv, files)
    return kind, features_from(fields)


@pytest.mark.parametrize("arguments", [["--n", "5"], ["--n=5"], ["-n", "5"], ["n=5"]])
def test_spellings_of_an_option_give_one_feature(arguments):
    kind, features = read("/opt/bin/solve", *arguments)
    assert (kind.name, features) == ("solve", {"n": 5})


def test_flags_and_positions_are_features_but_files_and_secrets_are_not():
    argv = ["solve", "mesh.dat", "-3", "fine", "--fast", "--password=hunter2", "--out", "out.dat"]
    assert read(*argv, files={"mesh.dat", "out.dat"})[1] == {"arg2": -3, "arg3": "fine", "fast": 1}


def test_an_interpreter_is_named_after_its_script_and_versioned_by_its_contents(tmp_path):
    script = tmp_path / "fit.py"
    script.write_text("a")
    before, features = read("python3", "-u", str(script), "7")
    script.write_text("bc")
    after, _ = read("python3", str(script))
    assert (before.name, after.name, features) == ("fit.py", "fit.py", {"arg1": 7})
    assert before.version != after.version


def test_inline_code_that_differs_only_in_numbers_is_one_kind():
    (small, features), (large, _), (other, _) = (read("sh", "-c", code) for code in ("fit 10", "fit 2000", "plot 10"))
    assert small.name == large.name != other.name
    assert features == {"number0": 10}
