"""Options as people type them, and mistakes that are caught before any rank starts."""

import pytest
from click import BadParameter
from click.testing import CliRunner

from mpicoll.cli import main
from mpicoll.commands.commandline import Names, Sizes, format_size


@pytest.mark.parametrize(
    ("text", "size"),
    [("8", 8), ("8B", 8), ("64k", 65536), (" 64 KiB ", 65536), ("1.5M", 3 << 19), ("1gb", 1 << 30)],
)
def test_sizes_take_units_in_any_spelling(text, size):
    assert Sizes().convert(text, None, None) == size
    assert Sizes(many=True).convert(f"1, {text},", None, None) == [1, size]


@pytest.mark.parametrize("text", ["", "0", "-1", "K", "1e3", "1T", "0.1", "1,2", "9" * 400])
def test_other_text_is_no_size(text):
    with pytest.raises(BadParameter, match="not a positive size"):
        Sizes().convert(text, None, None)


def test_sizes_are_said_in_their_largest_unit():
    assert list(map(format_size, [0, 1023, 1024, 3 << 19])) == ["0 B", "1023 B", "1 KiB", "1.5 MiB"]


def test_names_take_any_case_aliases_and_repeats():
    names = Names(["a", "b", "c"], {"bee": "b"})
    assert names.convert("C, Bee,,c", None, None) == ["c", "b"]
    assert names.convert("ALL", None, None) == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("bench allreduc", "'allreduc' is not one of allreduce"),
        ("bench -d float128", "'float128' is not one of"),
        ("bench -f 1", "not a number above 1"),
        ("bench --repeat-ms nan", "not a number above 0"),
        ("bench --backend nccl", "unknown backend 'nccl'; expected one of auto, reference"),
        ("bench --plot out.txt", ".png"),
        ("bench -n 0", "-n"),
        ("bench -n 10000000", "-n is the number of ranks"),
        ("check --require shm,gpu", "unknown backend 'gpu'"),
        ("check --timeout 0", "not a number above 0"),
        ("check --min-busbw fast", "not a number above 0"),
    ],
)
def test_wrong_usage_exits_with_2_and_names_the_cause(words, cause):
    result = CliRunner().invoke(main, words.split())
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in result.stderr


@pytest.mark.parametrize("variable", ["MPICOLL_BACKEND", "MPICOLL_TIMEOUT", "MPICOLL_CHUNK_BYTES"])
def test_a_bad_variable_is_wrong_usage(variable):
    result = CliRunner().invoke(main, ["info"], env={variable: "soon"})
    assert result.exit_code == 2
    assert variable in result.stderr
    assert "'soon'" in result.stderr


@pytest.mark.parametrize("command", main.commands)
def test_every_command_has_help(command):
    result = CliRunner().invoke(main, [command, "-h"])
    assert result.exit_code == 0
    assert "--ranks N" in result.stdout
    assert "--json" in result.stdout
