"""The shell examples run, and each synopsis agrees with `--help`."""

import re
import shlex
import socket
import subprocess

import pytest
from pages import DEFAULT_ADDRESS, EXAMPLES, ROOT, RUN_ELSEWHERE, examples_in, runs_elsewhere

# These are sized for a GPU, or drive one.
GPU_PAGES = ["docs/guides/load-testing.md", "docs/internals/contributing.md", "docs/performance.md"]
LAB = "docs/start/lab.md"
# It shows the line that `user add` prints, which the lab's quick start runs.
(LOGIN,) = [example for example in examples_in("sh") if example.text.startswith("telegpu login")]
PLAIN = [example for example in examples_in("sh") if example.page not in [*GPU_PAGES, LAB] and example != LOGIN]


def commands(example):
    lines = example.text.replace("\\\n", "").splitlines()
    return [re.sub(r"\s+#.*", "", line) for line in lines if line.strip()]


@pytest.fixture
def unused_port():
    """It is bound but not listening, so nothing can answer there."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def test_every_example_is_of_a_kind_that_is_tried():
    languages = {"sh", "rust", "toml", "json", ""}
    untried = [example for example in EXAMPLES if example.language not in languages and not runs_elsewhere(example)]
    assert not untried


@pytest.mark.parametrize(("page", "words", "runner"), RUN_ELSEWHERE)
def test_an_example_that_runs_elsewhere_is_read_there(page, words, runner):
    assert any(example.page == page and words in example.text for example in EXAMPLES)
    assert page.removeprefix("docs/") in (ROOT / runner).read_text()


@pytest.mark.parametrize("example", PLAIN, ids=str)
def test_a_shell_example_runs(example, server, run):
    for command in commands(example):
        command = command.replace(DEFAULT_ADDRESS, server)
        if not command.startswith("telegpu bench"):
            run("bash", "-eo", "pipefail", "-c", command)
            continue
        # A bound on latency may fail on a busy machine, but only after the load has run and has its report.
        has_bound = re.search("--max-p|--find-rate", command)
        done = run("bash", "-c", f"{command} --duration 300ms", codes=(0, 1) if has_bound else (0,))
        assert "p99" in done.stdout


@pytest.mark.parametrize("example", [example for example in examples_in("sh") if example.page in GPU_PAGES], ids=str)
def test_a_command_for_a_gpu_is_well_formed(example, unused_port, run):
    if "--baseline" in example.text:
        run("telegpu", "bench", "launch", "--requests=3", "-o", "before.json")
    for command in commands(example):
        words = shlex.split(command)
        if words[0] == "telegpu":
            done = run(*words, codes=(1,), TELEGPU_SERVER=f"127.0.0.1:{unused_port}")
            assert "cannot reach" in done.stderr
        elif words[:2] == ["cargo", "bench"]:
            names = re.findall(r"--bench (\w+)", command)
            assert names and set(names) <= {path.stem for path in (ROOT / "benches").iterdir()}
        else:
            (file,) = [word for word in words if "/" in word]
            assert (ROOT / file).is_file()


def test_the_labs_quick_start(folder, home, unused_port):
    def here(text):
        text = text.replace("0.0.0.0", "127.0.0.1").replace("gpu.lab.example", "127.0.0.1")
        return text.replace(":7171", f":{unused_port}")

    environment = home | {"XDG_CONFIG_HOME": str(folder / "config")}

    def shell(script, **options):
        command = ["bash", "-ec", here(script)]
        done = subprocess.run(
            command, cwd=folder, env=environment, capture_output=True, text=True, check=False, **options
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    on_the_server, on_a_laptop = (commands(example) for example in examples_in("sh") if example.page == LAB)
    *set_up, serve = on_the_server
    added = shell("\n".join(set_up))
    token = re.search(r"^tgpu_\S+$", added.stdout, re.MULTILINE)[0]
    login = re.search(r"telegpu login .*", added.stderr)[0]
    assert login.startswith(here(LOGIN.text).partition("MII")[0])
    with subprocess.Popen(shlex.split(here(serve)), cwd=folder, env=environment, stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout.readline().startswith(b"listening on")
            shell(login, input=token)
            shell("\n".join(on_a_laptop))
        finally:
            server.terminate()
    assert (folder / "product.npy").is_file()


SYNOPSES = [example for example in examples_in("") if example.text.startswith("telegpu")]


@pytest.mark.parametrize("example", SYNOPSES, ids=str)
def test_a_synopsis_names_only_what_help_shows(example, run):
    for line in re.sub(r"\n +", " ", example.text).splitlines():
        program, *words = line.split()
        path = [program]
        for word in words:
            choice = word.strip("[]").split("|")[0]
            if not re.search(
                rf"^Commands:\n(  .*\n)*  {re.escape(choice)}\b", run(*path, "--help").stdout, re.MULTILINE
            ):
                break
            path.append(choice)
        first, *alternatives = line.split(" | ")
        for part, command in [(first, path), *((part, [*path[:-1], part.split()[0]]) for part in alternatives)]:
            if command[-1].startswith("-"):
                command = path
            shown = run(*command, "--help").stdout
            for flag in re.findall(r"(?<![\w-])--?[a-z][\w-]*", part):
                assert re.search(rf"{flag}\b", shown), f"`{' '.join(command)} --help` lacks {flag}"
