"""Options as people type them, and mistakes that are caught before any rank starts."""

import re

import pytest
from click import BadParameter
from click.testing import CliRunner

from mpicoll.cli import main
from mpicoll.commands.commandline import Names, Sizes, format_size
from mpicoll.conformance.spellings import SHORT_DTYPES
from mpicoll.dtypes import REDUCIBLE


@pytest.mark.parametrize(
    ("text", "size"),
    [("8", 8), ("8B", 8), ("64k", 65536), (" 64 KiB ", 65536), ("1.5M", 3 << 19), ("1gb", 1 << 30)],
)
def test_sizes_take_units_in_any_spelling(text, size):
    assert Sizes().convert(text, None, None) == size
    assert Sizes(many=True).convert(f"1, {text},", None, None) == [1, size]


@pytest.mark.parametrize(
    "text", ["", "0", "-1", "K", "1e3", "1T", "0.1", "1.024", "1,2", "9" * 400]
)
def test_other_text_is_no_size(text):
    with pytest.raises(BadParameter, match="not a positive size"):
        Sizes().convert(text, None, None)


def test_sizes_are_said_in_their_largest_unit():
    assert list(map(format_size, [0, 1023, 1024, 3 << 19])) == ["0 B", "1023 B", "1 KiB", "1.5 MiB"]


def test_names_take_any_case_aliases_and_repeats():
    names = Names(["a", "broadcast", "c"])
    assert names.convert("C, Bcast,,c", None, None) == ["c", "broadcast"]
    assert names.convert("ALL", None, None) == ["a", "broadcast", "c"]


@pytest.mark.parametrize(
    "text", ["1,048,576", "1,024K", "16,384", "1,500", "262,144 B", "8,1,048,576", "1K,4,096"]
)
def test_thousands_separators_are_not_taken_for_a_list(text):
    with pytest.raises(BadParameter, match="could be one number or a list"):
        Sizes(many=True).convert(text, None, None)


@pytest.mark.parametrize("text", ["8,64,256", "64,128", "100B,200B", "1, 500", "8,100,1000"])
def test_lists_that_cannot_be_one_number_are_lists(text):
    assert Sizes(many=True).convert(text, None, None) == list(map(int, re.findall(r"\d+", text)))


def parsed(line):
    name, *words = line.split()
    return main.commands[name].make_context(name, words, **main.context_settings).params


@pytest.mark.parametrize(
    ("name", "option"),
    [
        (name, option)
        for name, command in main.commands.items()
        for option in command.params
        if isinstance(option.type, Names) or getattr(option.type, "many", False)
        if option.name != "backend"
    ],
    ids=lambda each: getattr(each, "name", each),
)
def test_every_list_adds_up(name, option):
    free = {"sizes": [8, 64], "require": ["cuda", "shm"], "patterns": ["a*", "b*"]}
    first, second = free.get(option.name) or option.type.choices[:2]
    flag = option.opts[0] if option.opts[0].startswith("-") else ""
    found = parsed(f"{name} {flag} {first} {flag} {second},{first}")[option.name]
    assert found == [first, second]


@pytest.mark.parametrize(
    ("word", "dtype"),
    [("half", "float16"), ("Double", "float64"), ("fp32", "float32"), ("bf16", "bfloat16")]
    + [(SHORT_DTYPES[str(dtype)], str(dtype)) for dtype in REDUCIBLE],
)
@pytest.mark.parametrize("flag", ["-d", "--dtype", "--datatype"])
def test_the_commands_share_their_dtypes(flag, word, dtype):
    assert parsed(f"bench {flag} {word}")["datatype"] == [dtype]
    assert parsed(f"conformance {flag} {word}")["dtypes"] == [dtype]


@pytest.mark.parametrize(
    ("word", "in_bench", "in_conformance"),
    [
        ("all_reduce", "allreduce", "allreduce"),
        ("All-To-All-v", "alltoallv", "alltoallv"),
        ("reducescatter", "reduce_scatter", "reduce_scatter"),
        ("bcast", "broadcast", "broadcast"),
        ("pingpong", "roundtrip", "send"),
        ("send", "roundtrip", "send"),
    ],
)
def test_the_commands_share_their_calls(word, in_bench, in_conformance):
    assert parsed(f"bench {word}")["ops"] == [in_bench]
    assert parsed(f"conformance --call {word}")["calls"] == [in_conformance]


def test_a_list_of_cases_names_each_filter_that_matches_nothing():
    words = "--case all_reduce/bf16/mean/531 --case typo* --call allreduce,gather -d bf16,i8"
    result = CliRunner().invoke(main, ["conformance", "--list", *words.split(), "-oavg,max"])
    assert (result.exit_code, result.stdout) == (0, "allreduce/bfloat16/avg/531\n")
    unmatched = ["--case typo*", "--call gather", "--dtype int8", "--op max"]
    assert result.stderr.splitlines() == [f"{each} matches no case" for each in unmatched]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("bench allreduc", "'allreduc' is not one of allreduce"),
        ("bench -d float128", "'float128' is not one of"),
        ("bench -f 1", "not a number above 1"),
        ("bench --repeat-ms nan", "not a number above 0"),
        ("bench --backend nccl", "unknown backend 'nccl'; expected one of auto, reference"),
        ("bench --plot out.txt", ".png"),
        ("bench -s 1,048,576", "could be one number or a list"),
        ("conformance --backend shm --backend reference", "one backend, not shm and reference"),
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
    assert "--json" in result.stdout or command == "run"
