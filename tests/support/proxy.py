"""nginx as a reverse proxy on loopback."""

from contextlib import contextmanager

from tests.support.environment import find_free_port, find_program, run_in_background, wait_for_port

_TEMPORARY_PATHS = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")


@contextmanager
def run_nginx(directory, location):
    """Serve one `location` block, with nginx's defaults otherwise, and yield the base URL."""
    port = find_free_port()
    paths = "".join(f"{name}_temp_path {directory / name};" for name in _TEMPORARY_PATHS)
    config = directory / "nginx.conf"
    config.write_text(
        f"daemon off; master_process off; pid {directory / 'nginx.pid'}; events {{}}"
        f"http {{ access_log off; {paths} server {{ listen 127.0.0.1:{port}; {location} }} }}"
    )
    with run_in_background(
        [find_program("nginx"), "-e", "stderr", "-c", config], directory / "nginx.log"
    ):
        wait_for_port(port)
        yield f"http://127.0.0.1:{port}"
