"""A real nginx in front of a controller, set up as a laboratory's web server would be."""

import socket
import subprocess
from contextlib import contextmanager

from daqmill.launch.broker import free_ports
from tools.harness.stack import wait_for

USER, PASSWORD = "shift", "not-a-real-password"
# There are no workers to run as `user`, but nginx still looks its default up, which Debian lacks.
_CONFIGURATION = """
daemon off; master_process off; user root; pid nginx.pid; events {{}}
http {{
    access_log off;
    client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp;
    uwsgi_temp_path tmp; scgi_temp_path tmp;
    server {{
        listen 127.0.0.1:{port};
        auth_basic daq; auth_basic_user_file users;
        location {prefix} {{ proxy_pass {url}/; proxy_set_header Host daq.example; }}
    }}
}}
"""


@contextmanager
def nginx(folder, url, prefix):
    """Serve `url` under the path `prefix`, behind a password, and give the address of that."""
    [port] = free_ports(1)
    (folder / "users").write_text(f"{USER}:{{PLAIN}}{PASSWORD}\n")
    (folder / "nginx.conf").write_text(_CONFIGURATION.format(port=port, url=url, prefix=prefix))

    def listens():
        assert server.poll() is None, "nginx has ended"
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", port))

    with subprocess.Popen(["nginx", "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as server:
        try:
            wait_for(listens)
            yield f"http://127.0.0.1:{port}{prefix}"
        finally:
            server.kill()
