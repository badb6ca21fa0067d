"""The manual's code, as far as it can be checked without a cluster. tests/e2e/test_manual.py has the rest."""

import ast
import importlib.util
import re
import symtable
from pathlib import Path

import pytest
import typer.main

from rtj.api import names
from rtj.api.defaults import problems_in
from rtj.api.spec import JobSpec
from rtj.cli.main import app
from rtj.cluster.error_patterns import ErrorPatternTable
from rtj.cluster.jobs import Job
from rtj.cluster.signals import SignalTable
from rtj.manifests.validation import errors_at_apply, errors_in, warnings_about
from tests import prometheus
from tests.manual import manifests
from tests.manual.commands import SHELLS, calls_of, commands_in
from tests.manual.pages import PAGES, REPOSITORY, blocks_in
from trainer_sidecar.protocol.profiling import ProfileRequest
from trainer_sidecar.supervisor.monitor import profiling

CHECKED_PROGRAMS = {"rtj", "make", "python", "kubectl", "helm", "nsys"}
# Of these, only the paths are checked.
OTHER_PROGRAMS = {".", "cp", "rm", "date", "docker", "jq", "kind", "torchrun", ".ci/install-system", ".ci/build-image"}
OUR_PACKAGES = {"rtj": REPOSITORY / "operator", "trainer_sidecar": REPOSITORY, "benchmarks": REPOSITORY}
RTJ = typer.main.get_command(app)


@pytest.mark.parametrize("block", blocks_in(*SHELLS), ids=str)
def test_a_shell_block_calls_known_programs_on_paths_that_exist(block):
    commands = commands_in(block)
    words = [word for command in commands for word in command.words]
    paths = [word for word in words if re.match(r"(charts|crds|examples|tests|\.ci)/", word)]

    assert commands
    assert {command.words[0] for command in commands} <= CHECKED_PROGRAMS | OTHER_PROGRAMS
    assert [path for path in paths if not (REPOSITORY / path).exists()] == []


def test_rtj_takes_its_commands():
    assert [f"{call}: {problem}" for call in calls_of("rtj") if (problem := refusal_of(call))] == []


def refusal_of(call):
    command, words = RTJ, list(call.words[1:])
    while words and words[0] in getattr(command, "commands", ()):
        command = command.commands[words.pop(0)]
    if hasattr(command, "commands") and words and not words[0].startswith("-"):
        return f"there is no command {words[0]}"
    if not call.is_whole or any(word in ("--help", "--install-completion", "--show-completion") for word in words):
        known = {"--help", *(name for each in command.params for name in (*each.opts, *each.secondary_opts))}
        return {word.partition("=")[0] for word in words if re.match("--?[a-zA-Z]", word)} - known
    try:
        command.make_context("rtj", words)
    except Exception as error:  # typer does not export the base of its errors
        return repr(error)
    return None


def test_make_has_its_targets():
    targets = re.findall(r"^([\w-]+):", (REPOSITORY / "Makefile").read_text(), re.MULTILINE)

    assert [str(call) for call in calls_of("make") if call.words[1] not in targets] == []


def source_of(module):
    path = Path(OUR_PACKAGES[module.partition(".")[0]], *module.split("."))
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")


def test_python_has_its_modules():
    modules = {call.words[2] for call in calls_of("python") if call.words[1] == "-m"} - {"module"}
    ours = {module for module in modules if module.partition(".")[0] in OUR_PACKAGES}

    assert [module for module in ours if not source_of(module).exists()] == []
    assert [module for module in modules - ours if not importlib.util.find_spec(module.partition(".")[0])] == []


def test_nsys_is_called_as_the_manual_says():
    [call] = calls_of("nsys")
    flags = profiling.nsys_flags(ProfileRequest(workers=("*",), start=1, stop=2, path="/"), rank=0)

    assert call.words[2:-1] == tuple(f"--{flag}={value}" for flag, value in flags.items() if flag != "output")


@pytest.mark.parametrize("block", blocks_in("python"), ids=str)
def test_python_compiles_and_what_it_imports_of_ours_is_there(block):
    """The sources are read, since importing Lightning and transformers takes ten seconds."""
    compile(block.text, str(block), "exec")

    for node in ast.walk(ast.parse(block.text)):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] in OUR_PACKAGES:
            symbols = symtable.symtable(source_of(node.module).read_text(), node.module, "exec").get_symbols()
            defined = {symbol.get_name() for symbol in symbols if symbol.is_local()}
            assert {alias.name for alias in node.names} <= defined


@pytest.mark.parametrize("block", blocks_in("yaml"), ids=str)
def test_yaml_is_sound_for_what_it_is(block, tmp_path):
    for document in manifests.documents_in(block):
        if manifests.is_values(document):
            assert problems_in(document.get("jobDefaults", {})) == []
            SignalTable(document.get("signals"))
            ErrorPatternTable(document.get("errorPatterns"))
        elif "scrape_configs" in document:
            (tmp_path / "prometheus.yaml").write_text(block.text)
            prometheus.promtool("check", "config", "--syntax-only", tmp_path / "prometheus.yaml")
        else:
            whole = manifests.as_object(document)
            assert whole, "neither an object, nor fields of a job's spec, nor chart values"
            assert whole["kind"] != names.KIND or problems_of(whole) == []


def problems_of(whole):
    JobSpec.model_validate(whole["spec"], extra="forbid", by_name=False)
    job = Job.from_json({**whole, "metadata": {"namespace": "default", **whole["metadata"]}})
    return [*errors_in(job), *errors_at_apply(job), *warnings_about(job.spec)]


def test_the_readmes_way_in_is_the_one_that_is_run_on_the_sandbox():
    def calls(page, heading=None):
        blocks = [block for block in PAGES[page].blocks if block.language == "sh" and heading in (None, block.heading)]
        return {command.words for block in blocks for command in commands_in(block)}

    assert set() < calls("README.md", "Run your script") <= calls("first-job.md")
