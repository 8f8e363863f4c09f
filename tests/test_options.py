"""The options are declared once. The manual's table, the flags, the keywords and the pipeline's keys must agree."""

import inspect
import re

import pytest

import tilepipe
from tests.manual import first_table_of
from tilepipe import RequestError, values
from tilepipe.cli.main import cli
from tilepipe.options import JobOptions, PipelineOptions, StepOptions, VerifyOptions, options_of, spelling
from tilepipe.pipeline.file import load_pipeline

ROWS = [{head: cell.replace("`", "") for head, cell in row.items()} for row in first_table_of("docs/commands.md")]
BY_KEYWORD = {row["Python keyword"]: row for row in ROWS if row["Python keyword"]}
OF_STEPS, OF_PIPELINES = options_of(StepOptions), options_of(PipelineOptions)
DECLARED = options_of(VerifyOptions) | OF_STEPS | OF_PIPELINES

# A value as it is typed and as Python has it, by the check that takes it, or else by the option's name.
EXAMPLES = {
    values.integers: [("5,9", [5, 9]), ("1", 1)],
    values.extents: [("5,9", [5, 9]), ("1", 1), ("t=301,x=2.5um", "t=301,x=2.5um")],
    values.spacing: [("y=0.65um,x=0.65um", "y=0.65um,x=0.65um")],
    values.words: [("0,GFP", [0, "GFP"]), ("t", "t")],
    values.named_paths: [("flat=a.tif", {"flat": "a.tif"})],
    values.sides: [("64,32", (64, 32)), ("64", 64)],
    values.index: [("0", 0), ("2", 2)],
    values.count: [("2", 2)],
    values.seconds: [("0.5", 0.5), ("3", 3)],
    values.byte_count: [("4GB", 4 * 10**9), ("4000", 4000)],
    values.switch: [("true", True), ("false", False)],
    values.nodata: [("-9999", -9999), ("0.5", 0.5), (str(2**63 - 1), 2**63 - 1), ("none", "none")],
    values.region: [("0:,1000:1800", "0:,1000:1800"), ("z=0:10,t=5:6", "z=0:10,t=5:6")],
    values.mode: [("wrap", "wrap"), ("x=wrap,y=nearest", "x=wrap,y=nearest")],
    values.as_number: [("-9999", -9999), ("0.5", 0.5), (str(2**64 - 1), 2**64 - 1)],
    values.bbox: [("-10,35.5,5,45", [-10, 35.5, 5, 45])],
    "series": [("0", 0), ("2", 2), ("all", "all")],
    "zarr_format": [("2", 2), ("3", 3)],
    "codec": [("zstd:9", "zstd:9")],
    "scheduler": [("tcp://127.0.0.1:8786", "tcp://127.0.0.1:8786")],
}

_CLUSTER = {"backend": "auto", **dict.fromkeys(["devices", "workers", "streams", "memory_limit", "scheduler"])}
# Of the first release: what could be given by position, and the keywords with their defaults.
RELEASED = {
    "process": (
        ["input", "output", "steps"],
        {"nodata": "auto", "holes": "keep", "level": 0, "layout": "auto", **_CLUSTER}
        | dict.fromkeys(["axes", "series", "array", "zarr_format", "codec", "chunk", "pyramid", "tile", "batch"])
        | {"overwrite": False, "update": False, "dry_run": False, "trace": None, "progress": None},
    ),
    "verify": (
        ["output"],
        {"repair": False, "samples": None, "input": None, "functions": (), "progress": None, **_CLUSTER},
    ),
    "run_pipeline": (["path"], {"inputs": None, "output": None, "dry_run": False, "trace": None, "progress": None}),
}


def examples_of(name):
    option = DECLARED[name]
    words = [(word, word) for word in str(option.metavar).split("|")]
    return EXAMPLES.get(name) or EXAMPLES.get(option.check) or words


def flags_of(command):
    flags = (flag for each in cli.commands[command].params for flag in (*each.opts, *each.secondary_opts))
    return {flag for flag in flags if flag.startswith("--")}


def flags_in(rows):
    return {flag for row in rows for flag in row["flag"].split(", ")}


def parameters_of(function, kind):
    return {name: each.default for name, each in inspect.signature(function).parameters.items() if each.kind is kind}


@pytest.fixture
def load(tmp_path):
    def load(text="", step=""):
        (tmp_path / "p.yaml").write_text(f"version: 1\nsteps:\n- filter: median\n  {step or 'size: 3'}\n{text}\n")
        return load_pipeline(tmp_path / "p.yaml")

    return load


@pytest.mark.parametrize("name", OF_STEPS | OF_PIPELINES)
def test_the_manual_has_each_options_flag_key_and_default(name):
    option, row = DECLARED[name], BY_KEYWORD[name]
    section = "steps" if name in OF_STEPS else option.section
    assert row["flag"].split(", ")[0] == f"--{spelling(name).replace('_', '-')}"
    assert row["pipeline key"] == ("" if section is None else f"{section}.{spelling(name)}".removeprefix("."))
    if option.default is not None:  # otherwise the plan decides, and the manual says how
        assert row["default"] == ("Off" if option.default is False else str(option.default))


def test_the_manual_has_no_other_keywords():
    of_filters, of_files = {"percentile", "rank", "args"}, {"inputs", "output"}
    assert BY_KEYWORD.keys() == {*OF_STEPS, *OF_PIPELINES, *of_filters, *of_files}
    assert len(flags_in(ROWS)) == sum(row["flag"].count("--") for row in ROWS)


def test_the_commands_have_the_manuals_flags():
    """Those of steps are not for `run`, and the last four only for that."""
    assert flags_of("filter") == flags_in(ROWS[:-4])
    assert flags_of("median") == flags_of("filter") - {"--percentile", "--rank", "--arg"}
    assert flags_of("calc") == flags_of("run") - flags_in(ROWS[-4:]) | {"--dtype", "--channels"}
    assert flags_of("run") == flags_in(row for row in ROWS if not row["pipeline key"].startswith("steps."))


def test_process_has_the_manuals_keywords_with_their_declared_defaults():
    listed = [row["Python keyword"] for row in ROWS[:-4] if not row["pipeline key"].startswith("steps.")]
    expected = {name: options_of(JobOptions)[name].default for name in listed if name}
    assert parameters_of(tilepipe.process, inspect.Parameter.KEYWORD_ONLY) == {**expected, "progress": None}


@pytest.mark.parametrize("name", RELEASED)
def test_the_released_signatures_still_hold(name):
    function, (positional, keywords) = getattr(tilepipe, name), RELEASED[name]
    assert list(parameters_of(function, inspect.Parameter.POSITIONAL_OR_KEYWORD)) == positional
    now = parameters_of(function, inspect.Parameter.KEYWORD_ONLY)
    assert {key: repr(now.get(key, "gone")) for key in keywords} == {key: repr(each) for key, each in keywords.items()}


def test_a_pipeline_file_takes_just_the_manuals_keys(load):
    def offered(**texts):
        with pytest.raises(RequestError, match="has no key 'zzz'") as caught:
            load(**texts)
        return re.search("use one of: (.*)", str(caught.value))[1].split(", ")

    keys = {*offered(text="zzz: 1"), *(f"steps.{key}" for key in offered(step="zzz: 1"))}
    keys |= {f"{section}.{key}" for section in ("storage", "cluster") for key in offered(text=f"{section}: {{zzz: 1}}")}
    listed = {row["pipeline key"] for row in ROWS} - {"", "steps.percentile", "steps.rank"}  # a median has neither
    of_graphs = {"outputs", *(f"steps.{key}" for key in ("calc", "function", "name", "from", "holes"))}
    assert keys == {"version", "steps", "steps.filter", "storage", "cluster", *of_graphs, *listed}


@pytest.mark.parametrize(
    "name", [name for name, each in OF_PIPELINES.items() if each.section is not None and name != "with_"]
)
def test_a_key_means_what_its_keyword_does(name, load):
    section, _, key = BY_KEYWORD[name]["pipeline key"].rpartition(".")
    for text, value in examples_of(name):
        settings = load(f"{section}:\n  {key}: {text}" if section else f"{key}: {text}").settings
        assert list(settings) == [name]
        assert PipelineOptions(**settings) == PipelineOptions(**{name: value})


@pytest.mark.parametrize("name", [name for name in DECLARED if name != "cval"])
def test_a_check_takes_a_value_as_text_or_as_python_has_it(name):
    """But for `cval`, which waits for the image's type."""
    check = DECLARED[name].check
    for text, value in examples_of(name):
        checked = check(name, value)
        assert repr(check(name, text)) == repr(checked) == repr(check(name, checked))
        assert checked in (value, (value,)) or checked == tuple(value)


def test_a_cval_may_be_text_too(small_tiff, tmp_path):
    steps = ({"filter": "median", "size": 3, "mode": "constant", "cval": cval} for cval in (7, "7"))
    reports = [tilepipe.process(small_tiff, tmp_path / "out.zarr", step, backend="cpu") for step in steps]
    assert [report["status"] for report in reports] == ["finished", "up to date"]
