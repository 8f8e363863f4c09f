"""Runs what the manual shows. A kind of block or command that is not known here fails."""

import ast
import contextlib
import inspect
import json
import logging
import os
import re
import runpy
import shutil
import signal
import subprocess
import sys
import tomllib
from importlib import import_module
from pathlib import Path

import pytest
from click.testing import CliRunner

import tilepipe
from benchmarks.__main__ import parse as parse_benchmark
from tests import oracle
from tests.backends.devices import H100
from tests.helpers import ROOT, read_zarr, run_cli
from tests.manual import EXAMPLES, HEIGHTS, IMAGE, OUTPUTS, PAGES, Block, blocks_of, furnish, make_output
from tests.windows.test_cuda import assert_compiles
from tilepipe.cli.main import cli

# Which a page may use without importing them.
LIBRARIES = {"np": "numpy", "xr": "xarray", **{name: name for name in ("rasterio", "rioxarray", "xarray", "zarr")}}
PLACEHOLDER = re.compile(r"\[?[A-Z]{4,}(\.\w+|\.\.\.)?\]?")
PUBLIC_CALL = rf"(?:tilepipe\.)?({'|'.join(tilepipe.__all__)})\(((?:input|path|output), .*)\)"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    furnish(tmp_path)
    monkeypatch.chdir(tmp_path)
    logger = logging.getLogger("tilepipe")
    monkeypatch.setattr(logger, "propagate", logger.propagate)  # the command sets both for good
    level = logger.level
    yield tmp_path
    logger.setLevel(level)


def parse(name, *arguments):
    return cli.commands[name].make_context(name, list(arguments)).params


def needs_gpu(words):
    return words[0] == "tilepipe" and any(".cu:" in word or word == "cuda" for word in words)


def is_of_a_cluster(block):
    return any(words[0] in ("dask", "openssl", "export") for words in block.commands)


def run_tilepipe(name, *arguments):
    given = parse(name, *arguments)
    if any(map(PLACEHOLDER.fullmatch, arguments)) or needs_gpu(["tilepipe", *arguments]):
        return
    writes = name in ("median", "filter", "calc")
    if writes and not (given["overwrite"] or given["update"]):
        shutil.rmtree(given["output"], ignore_errors=True)  # a page may show several ways to one output
        Path(given["output"]).unlink(missing_ok=True)
    for word in arguments:
        if word in OUTPUTS and not Path(word).exists() and not (writes and word == given["output"]):
            make_output(word)
    result = CliRunner().invoke(
        cli, [name, *arguments, *["--backend", "cpu"] * ("backend" in given)], standalone_mode=False
    )
    assert (result.exception, result.return_value or 0) == (None, 0), result.output
    if writes and not given["dry_run"]:
        assert tilepipe.verify(given["output"].replace("{series}", "1"), samples=0)["status"] == "intact"
    if name == "run" and given["report"]:
        assert json.loads(Path(given["report"]).read_text())["counts"].keys() == {"finished"}
    elif name == "run" and not given["dry_run"]:
        assert re.search(r"(?m)^\d+ written, in", result.output)


def run_command(words):
    while re.match(r"[A-Z_]+=", words[0]):
        variable, *words = words
        assert any(variable.split("=")[0] in path.read_text() for path in ROOT.glob("t*/**/*.py"))
    with pytest.MonkeyPatch.context() as monkeypatch:
        match words:
            case ["tilepipe", *arguments]:
                run_tilepipe(*arguments)
            case ["python", script, *arguments] if script.startswith("pipelines/"):
                names = {"INPUT": "in.tif", "OUTPUT": "script.zarr"}
                monkeypatch.setattr(sys, "argv", [script, *(names.get(each, each) for each in arguments)])
                runpy.run_path(script, run_name="__main__")
                assert tilepipe.open(sys.argv[2]).shape == IMAGE.shape
            # Not run: benchmarks take minutes, and they and the drawing need another extra.
            case ["python", "-m", "benchmarks", *arguments] if "--help" not in arguments:
                parse("median", "in.tif", "out.zarr", *getattr(parse_benchmark(arguments), "flags", []))
            case ["python", "-m", "benchmarks", *arguments]:
                subprocess.run([sys.executable, "-m", "benchmarks", *arguments], cwd=ROOT, check=True)
            # Not run: it would change the environment.
            case ["pip", "install", target]:
                extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
                assert target in [".", *(f".[{extra}]" for extra in extras)]
            # Not run: both install, and one would run this test.
            case ["scripts/demo" | "scripts/test" as script, *_]:
                assert os.access(ROOT / script, os.X_OK)
                subprocess.run(["bash", "-n", ROOT / script], check=True)
            # Not run: it needs Slurm. tests/pipeline/test_examples.py runs these scripts with stand-ins.
            case ["sbatch", script, *_, pipeline]:
                assert Path(pipeline).is_file()
                subprocess.run(["bash", "-n", script], check=True)
            case _:
                pytest.fail(f"no rule runs or checks {words}")


def check_signature(name, shown):
    """`...` and `**options` stand for any parameters that are left out."""
    real = inspect.signature(getattr(tilepipe, name)).parameters
    arguments = ast.parse(f"def f({shown.replace(', ...', '')}): pass").body[0].args
    names = [each.arg for each in arguments.args]
    assert names == list(real)[: len(names)] or ("..." in shown and names == [each for each in real if each in names])
    defaults = [*zip(names[::-1], arguments.defaults[::-1], strict=False)]
    defaults += zip((each.arg for each in arguments.kwonlyargs), arguments.kw_defaults, strict=True)
    for parameter, default in defaults:
        assert real[parameter].default == ast.literal_eval(default), parameter


def run_python(block, names):
    if file := re.match(r"# (\w+\.py)\n", block.text):
        Path(file[1]).write_text(block.text)
    for synopsis in re.findall(f"(?m)^{PUBLIC_CALL}$", block.text):
        check_signature(*synopsis)
    exec(re.sub(f"(?m)^{PUBLIC_CALL}$", "", block.text), names)
    if report := names.pop("report", None):
        assert report["status"] in ("finished", "up to date", "verified")
        assert all(each["status"] != "deferred" for each in report.get("files", []))


def save_cuda(block):
    function = re.search(r"__device__ \w+ (\w+)\(", block.text)[1]
    Path(f"{function}.cu").write_text(block.text)
    return f"{function}.cu"


@pytest.mark.parametrize("page", [page for page in PAGES + EXAMPLES if blocks_of(page) and page != "docs/stores.md"])
def test_the_snippets_of_a_page_run_in_turn(page, folder):
    """tests/stores/ has the page that needs a bucket."""
    names = {"tilepipe": tilepipe, "image": IMAGE, "heights": HEIGHTS}
    text = "".join(block.text for block in blocks_of(page) if block.language == "python")
    names |= {name: import_module(module) for name, module in LIBRARIES.items() if f"{name}." in text}
    for block in blocks_of(page):
        print(block.text)
        match block.language:
            case "sh":
                for words in block.commands * (not is_of_a_cluster(block)):
                    run_command(words)
            case "python":
                run_python(block, names)
            case "yaml":
                Path("shown.yaml").write_text(block.text)
                assert tilepipe.run_pipeline("shown.yaml", backend="cpu")["counts"].keys() == {"finished"}
            case "cpp":
                name = save_cuda(block)
                assert any(f" {name}:" in each.text for each in blocks_of(page)), "no command uses it"
            case "json":
                json.loads(block.text)
            case other:
                assert other in ("", "text") and not re.search(r"(?m)^(\$ )?(tilepipe|import) ", block.text)


def test_signatures_in_the_text_are_the_real_ones():
    shown = [
        each
        for page in PAGES
        for each in re.findall(f"`{PUBLIC_CALL.replace('.*', '[^`]*')}`", (ROOT / page).read_text())
    ]
    assert len(shown) >= 4
    for synopsis in shown:
        check_signature(*synopsis)


def anchors_of(page):
    headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?ms)^```.*?^```", "", page.read_text()))
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", (ROOT / page).read_text()):
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.exists(), name
        assert not anchor or anchor in anchors_of(target), f"{name}#{anchor}"


def test_every_example_shows_a_command_or_is_shown_in_one():
    manual = "".join(block.text for page in PAGES for block in blocks_of(page))
    assert [example for example in EXAMPLES if not blocks_of(example) and example not in manual] == []


@pytest.mark.parametrize(
    "command", ["tilepipe median in.tif out.zarr --sizes 3", "gdalinfo in.tif", "pip install .[gpu]"]
)
def test_a_wrong_or_unknown_command_does_not_pass(command, folder):
    with pytest.raises((Exception, pytest.fail.Exception), match=r"sizes|no rule|gpu"):
        run_command(command.split())


@pytest.mark.parametrize(
    ("page", "words"),
    [
        (page, each)
        for page in PAGES + EXAMPLES
        for block in blocks_of(page)
        for each in block.commands
        if needs_gpu(each)
    ],
)
def test_commands_for_a_gpu(page, words, backend, folder):
    """Without one, their CUDA functions are compiled."""
    for block in blocks_of(page):
        if block.language == "cpp":
            save_cuda(block)
    given = parse(*words[1:])
    if backend == "cuda":
        result = run_cli(*words[1:])
        assert result.returncode == 0, result.stderr
    elif ".cu:" in given.get("name", ""):
        arguments = {name: ast.literal_eval(value) for name, value in (each.split("=") for each in given["arg"])}
        assert_compiles({"filter": given["name"], "size": int(given["size"]), "args": arguments}, "u2", H100)


CLUSTER_BLOCKS = [block for page in PAGES for block in blocks_of(page) if is_of_a_cluster(block)]
CLUSTERS = [block for block in CLUSTER_BLOCKS if any(words[0] == "dask" for words in block.commands)]


@pytest.mark.slow
@pytest.mark.parametrize("block", CLUSTERS, ids=range(len(CLUSTERS)))
def test_clusters_of_your_own(block, backend, folder):
    """All the machines are this one, and their network is loopback."""
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    lines = [line for each in CLUSTER_BLOCKS if each not in CLUSTERS for line in each.lines]
    lines += [f"{line.removesuffix('&')} &" if line.startswith("dask ") else line for line in block.lines]
    script = "\n".join(lines).replace("/shared", str(folder)).replace("ib0", "lo")
    for words in Block("sh", script).commands:
        if words[0] == "dask":
            assert re.search(r" --(host 127\.0\.0\.1|interface lo) .*address 127\.0\.0\.1:0 ", " ".join(words))
            assert "scheduler" not in words or "--port 0" in " ".join(words)
    if backend == "cpu":
        script = script.replace("dask cuda ", "dask ").replace("--nthreads 16", "--nthreads 2")
    tools = "".join(f'{name}() {{ "{sys.executable}" -m {name} "$@"; }}\n' for name in ("dask", "tilepipe"))
    # A user types the next command only when the scheduler is up.
    script = re.sub(r"(?m)^dask scheduler.*", r"\g<0>\nuntil test -s dask.json; do sleep 0.1; done", script)
    with Path("log").open("w") as log:
        shell = subprocess.Popen(["bash", "-ec", tools + script], stderr=log, start_new_session=True)
    try:
        assert shell.wait(300) == 0, Path("log").read_text()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
    assert "of tls://127.0.0.1" in Path("log").read_text()
    oracle.assert_same_bits(read_zarr("slide.zarr"), oracle.rank_filter(IMAGE, 31))
