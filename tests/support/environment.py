"""Programs, processes, ports and paths for the tests and the benchmarks."""

import ctypes.util
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

ROOT = Path(__file__).parents[2]
SHARED_DATA = ROOT.parent / "shared" / "data"
ONCONTOUR_COMMAND = [sys.executable, "-m", "oncontour"]

_PORTS = iter(range(20000 + os.getpid() % 60 * 200, 32768))


def find_program(name):
    """Return the path of a system program, or a false value if it is missing.

    The virtual environment is not searched, since pynetdicom installs scripts there with the names
    of DCMTK's tools. `name` may also be libGL, or a kind of namespace.
    """
    if name == "libGL":
        return ctypes.util.find_library("GL")
    if name in ("network namespaces", "mount namespaces"):
        if not (shutil.which("unshare") and find_program("ip")):
            return None
        probe_command = isolate_command("true", own_mounts=name == "mount namespaces")
        return subprocess.run(probe_command, capture_output=True).returncode == 0
    directories = [
        *os.get_exec_path(),
        "/usr/sbin",
        "/usr/libexec/docker/cli-plugins",
        *sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin"))),
    ]
    search_path = [
        directory for directory in directories if Path(directory) != Path(sys.executable).parent
    ]
    return shutil.which(name, path=os.pathsep.join(search_path))


def isolate_command(*command, own_mounts=False):
    """Wrap `command` to run in a new network namespace that has only loopback.

    With `own_mounts` it also gets mount and PID namespaces, so that no child outlives it.
    """
    mount_options = ["--mount", "--mount-proc", "--pid", "--kill-child"] if own_mounts else []
    user_options = ["--map-current-user", "--keep-caps"] if os.geteuid() else []
    script = f'{find_program("ip")} link set lo up && ONLY_LOOPBACK=1 exec "$@"'
    return ["unshare", "--net", *mount_options, *user_options, "sh", "-c", script, "sh", *command]


def clear_settings_environment():
    """Remove the `ONCONTOUR_*` variables, which could point to a real installation's data."""
    for name in [name for name in os.environ if name.startswith("ONCONTOUR_")]:
        del os.environ[name]


def is_isolated():
    """Return whether this process was started through `isolate_command`."""
    return bool(os.environ.get("ONLY_LOOPBACK"))


def run_program(program, *arguments, check=True, **options):
    """Run a program's name or a command list to its end. With `check`, assert that it exits 0."""
    command = program if isinstance(program, list) else [find_program(program)]
    result = subprocess.run(
        [*command, *map(str, arguments)],
        capture_output=True,
        text=True,
        errors="replace",
        **options,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


@contextmanager
def run_in_background(command, log_path, **options):
    """Yield the process of `command`, with its output appended to `log_path`, then stop it."""
    with Path(log_path).open("ab") as file:
        process = subprocess.Popen(list(map(str, command)), stdout=file, stderr=file, **options)
    try:
        yield process
    finally:
        stop_process(process)


def stop_process(process):
    """Terminate `process`, and kill it after 30 s."""
    process.terminate()
    try:
        process.wait(30)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def find_free_port():
    """Return an unused port from a per-process range below the ephemeral ports."""
    for port in _PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no port is free")


def wait_until(condition, timeout_seconds=90, interval_seconds=0.03):
    """Poll `condition`, and return its first true value. The timeout only ends a hang."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition was not met before the timeout"
        time.sleep(interval_seconds)
    return value


def wait_for_port(port):
    """Wait until the loopback `port` accepts a connection."""

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    wait_until(is_listening)
