"""Starts the tests' Python processes as forks of one that has imported the large libraries.

A server is three processes, and importing those libraries is two thirds of its start. A fork is
still a child of whoever asked for it, with its own arguments, environment and files. It imports
SGLang and our package itself, since both read the environment as they are imported.

Forks share their hash seed, so the test of tensor parallelism sets COLD. It starts as a user's
server does, and so do those of installs, whose commands are not listed here.
"""

import _posixsubprocess
import atexit
import contextlib
import ctypes
import fcntl
import functools
import gc
import importlib
import os
import pickle
import runpy
import socket
import subprocess
import sys
import sysconfig
import threading
import time
from pathlib import Path
from typing import NamedTuple

import setproctitle

COLD = {"TEST_COLD_START": "1"}
SGLANG = f"{sysconfig.get_path('scripts')}/sglang"

_LIBRARIES = (
    "torch._functorch.aot_autograd torch._inductor.lowering transformers.image_processing_utils "
    "transformers.modeling_utils transformers.models.auto.tokenization_auto flashinfer.moe_ep "
    "openai.types.responses openai.types.realtime numba timm.data gguf aiohttp.web "
    "quack.compile_utils compressed_tensors xgrammar requests jsonschema zmq.auth.thread "
    "transformers.models.auto.processing_auto transformers.models.llama.modeling_llama "
    "transformers.models.qwen2_vl.image_processing_qwen2_vl "
    "transformers.models.siglip.modeling_siglip transformers.models.clip.modeling_clip"
)
# What they, or the loader, read at the start.
_READ_AT_START = ("TRITON_INTERPRET", "TORCHDYNAMO", "OMP_", "HF_", "LD_", "MALLOC_")
# Each of these imports SGLang.
_MODULES = (
    "sglang.launch_server sglang_mm_resident.launch_server sglang_mm_resident pytest tests.soak "
    "bench.serving tests.patches.cases tests.server.offline"
)
_PR_SET_CHILD_SUBREAPER = 36
_LOW_FILES = 512  # these numbers stay free for the files that a job inherits

_fork_exec = _posixsubprocess.fork_exec
_asking = threading.Lock()
_forked_templates = {}


class Job(NamedTuple):
    words: list[str]
    env: dict[str, str]
    folder: str
    files: list[int]  # the number that each file sent with it gets
    new_session: bool


def install():
    """`subprocess` and `multiprocessing` both end in this call."""
    _posixsubprocess.fork_exec = subprocess._fork_exec = _start


def _start(*arguments):
    words, _, _, kept, folder, env, stdin, _, _, stdout, _, stderr, *rest = arguments
    _, error_pipe, _, new_session, *_ = rest
    python, *words = map(os.fsdecode, words)
    env = dict(os.environ if env is None else (os.fsdecode(each).split("=", 1) for each in env))
    if python != sys.executable or not _imports_sglang(words) or COLD.items() <= env.items():
        return _fork_exec(*arguments)
    files = {n: n if given < 0 else given for n, given in enumerate((stdin, stdout, stderr))}
    files |= {number: number for number in kept if number != error_pipe}
    job = Job(words, env, os.path.abspath(folder or "."), list(files), new_session)
    key = os.getpid(), _settings(env)
    with _asking:
        template = _forked_templates.get(key) or _new_template(*key)
        with _adopting_orphans():
            socket.send_fds(template, [pickle.dumps(job)], list(files.values()))
            child, _ = int(template.recv(16)), template.recv(16)
    return child


def _imports_sglang(words):
    by_module = words[:1] == ["-m"] and words[1] in _MODULES.split()
    worker = (words[:1], words[-1:]) == (["-c"], ["--multiprocessing-fork"])
    return by_module or worker or words[:1] == [SGLANG]


def _settings(env):
    return frozenset(item for item in env.items() if item[0].startswith(_READ_AT_START))


@contextlib.contextmanager
def _adopting_orphans():
    """Only briefly: a failing worker signals its parent, which must not become the tests."""
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


@functools.lru_cache(maxsize=5)
def _new_template(owner, settings):
    """A socket to a process that forks on request, and ends when the socket closes."""
    ours, its = socket.socketpair(type=socket.SOCK_SEQPACKET)
    inherited = {name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ}
    with its:
        subprocess.Popen(
            [sys.executable, "-c", f"import {__name__}; {__name__}.main()"],
            env=inherited | dict(settings),
            cwd=Path(__file__).parents[1],
            stdin=its,
            stdout=subprocess.DEVNULL,
        )
    assert ours.recv(16) == b"ready", "the template died: see standard error"
    return ours


def main():
    gc.disable()
    reserved = [os.dup(1) for _ in range(_LOW_FILES)]  # a library may keep a file open
    for library in _LIBRARIES.split():
        # Some are missing or broken on some platforms. A job that needs one meets its error.
        with contextlib.suppress(Exception):
            importlib.import_module(library)
    # For each op that SGLang registers, torch would search every module for the caller's line.
    sys.modules["torch._library.utils"].get_source = lambda _: "unknown"
    for file in reserved:
        os.close(file)
    setproctitle.getproctitle()  # It finds the title by the environment, which a job replaces.
    gc.freeze()
    atexit.register(gc.unfreeze)  # or extensions report leaks
    gc.enable()
    install()
    channel = socket.socket(fileno=os.dup(0))
    os.dup2(1, 0)
    channel.send(b"ready")
    while True:
        job, files = _fork_on_request(channel)
        # Orphans go only to an ancestor, so each job gets a template of its own for its children.
        ours, channel = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if os.fork():
            break
        for file in (ours.detach(), *files):
            os.close(file)
    channel.close()
    _forked_templates[os.getpid(), _settings(job.env)] = socket.socket(fileno=_move(ours.detach()))
    _run(job, [*map(_move, files)])


def _move(file):
    moved = fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, _LOW_FILES)
    os.close(file)
    return moved


def _fork_on_request(channel):
    """Returns only in a fork, once the process between has ended and the asker has adopted it."""
    while (request := socket.recv_fds(channel, 2**18, 250))[0]:
        message, files, *_ = request
        if not (between := os.fork()):
            between = os.getpid()
            if child := os.fork():
                channel.send(b"%d" % child)
                os._exit(0)
            channel.close()
            while os.getppid() == between:
                time.sleep(0.001)
            return pickle.loads(message), files
        os.waitpid(between, 0)
        channel.send(b"adopted")
        for file in files:
            os.close(file)
    os._exit(0)


def _run(job, files):
    if job.new_session:
        os.setsid()
    for file, number in zip(files, job.files, strict=True):
        os.dup2(file, number)
        os.close(file)
    # The template's own streams remember what kind of file they had.
    sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115
    sys.stderr = open(2, "w", 1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    os.chdir(job.folder)
    os.environ.clear()
    os.environ.update(job.env)
    sys.path[:1] = [job.folder, *filter(None, job.env.get("PYTHONPATH", "").split(os.pathsep))]
    if job.words[0] == SGLANG:
        sys.argv = job.words
        runpy.run_path(SGLANG, run_name="__main__")
        return
    flag, program, *arguments = job.words
    sys.argv = [flag, *arguments]
    if flag == "-m":
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        exec(program, {})
