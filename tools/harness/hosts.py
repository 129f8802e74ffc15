"""Test hosts on one machine: namespaces that share nothing but a switch, whose links can fail.

The switch is a bridge in a namespace of its own, and no host has a route beyond it. The namespaces
have no names, and end with this process even if it is killed.
"""

import ctypes
import os
import shutil
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

_PROGRAMS = ("unshare", "nsenter", "ip", "ss", "tc")
_CLONE_NEWNET = 0x40000000
# Frames that are sent to the switch's own hardware address go no further.
_SWITCH_MAC = "02:00:00:00:00:00"
_UNSHARE = ["unshare", "--net", "--mount", "--uts", "--ipc", "--pid", "--fork", "--mount-proc"]
# A host sees only its own folder, at the path under which the folders of all hosts lie.
_BOOT = """hostname "$0" && mount -t tmpfs none /dev/shm && mount --bind "$1/hosts" /etc/hosts &&
    mount --bind "$1/$0" "$1" && ip link set lo up && echo up && read -r _"""


def why_not_possible():
    """Why this process cannot make hosts, or an empty text if it can."""
    if missing := [name for name in _PROGRAMS if not shutil.which(name)]:
        return f"{', '.join(missing)} must be on the PATH to make network namespaces"
    trial = [*_UNSHARE, "ip", "link", "add", "type", "veth"]
    refusal = subprocess.run(trial, capture_output=True, text=True).stderr.strip()
    return refusal and f"this user may not make network namespaces ({refusal})"


class Host:
    """A set of namespaces with an address and a folder. The folder outlasts a restart."""

    def __init__(self, root, name, number):
        self.name, self.root, self.folder = name, root, root / name
        self.address, self.mac = f"10.77.0.{number}", f"02:00:00:00:00:{number:02x}"
        self.folder.mkdir()
        self._holder, self._started = None, []

    def boot(self):
        command = [*_UNSHARE, "sh", "-c", _BOOT, self.name, self.root]
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._holder.stdout.readline() == b"up\n", f"the host {self.name} does not start"
        [first] = psutil.Process(self._holder.pid).children()
        self.pid = first.pid

    def halt(self):
        """End the first process of the host, whereupon the kernel kills all its others."""
        if self._holder is not None:
            self._holder.communicate()
        for process in self._started:
            process.wait()
        self._holder, self._started = None, []

    def start(self, *command, log, environment=None):
        """Run a command in the background, with its output added to the host's file `log`."""
        with (self.folder / log).open("a") as file:
            process = subprocess.Popen(
                self._inside(command),
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                env=environment,
                start_new_session=True,
            )
        self._started.append(process)
        return process

    def configure(self, program, *lines):
        """Give lines to `ip` or `tc`."""
        self._in_network([program, "-batch", "-"], "".join(f"{line}\n" for line in lines))

    def call(self, function, *arguments):
        """Call a function in the host's network. The sockets that it makes stay there."""

        def inside():
            with Path(f"/proc/{self.pid}/ns/net").open() as namespace:
                if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
                    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            return function(*arguments)

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(inside).result()

    def clients(self, port):
        """By the client's address, the number of TCP connections that are open to a port here."""
        command = ["ss", "--tcp", "--numeric", "--no-header", "state", "established"]
        lines = self._in_network([*command, f"sport = :{port}"]).splitlines()
        return Counter(line.split()[-1].rpartition(":")[0] for line in lines)

    def _in_network(self, command, text=""):
        enter = ["nsenter", f"--target={self.pid}", "--net"]
        return subprocess.check_output([*enter, *command], input=text, text=True)

    def _inside(self, command):
        enter = ["nsenter", f"--target={self.pid}", "--net", "--mount", "--uts", "--ipc", "--pid"]
        return [*enter, "env", f"--chdir={self.root}", *map(str, command)]


class Hosts(dict):
    """The hosts by name, and the faults of the network between them."""

    def __init__(self, root, names):
        """`root` is an empty directory outside /dev/shm."""
        super().__init__({name: Host(root, name, at) for at, name in enumerate(names, 1)})
        self._switch = Host(root, "switch", 0)
        lines = ["127.0.0.1 localhost", *(f"{host.address} {name}" for name, host in self.items())]
        (root / "hosts").write_text("\n".join(lines) + "\n")

    def __enter__(self):
        try:
            self._switch.boot()
            self._switch.configure("ip", f"link add switch address {_SWITCH_MAC} up type bridge")
            for host in self.values():
                self.plug_in(host)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for host in (*self.values(), self._switch):
            host.halt()

    def plug_in(self, host):
        """Start a host that is new or has vanished."""
        host.boot()
        port = f"to-{host.name}"
        self._switch.configure(
            "ip",
            f"link add {port} type veth peer name eth0 address {host.mac} netns {host.pid}",
            f"link set {port} master switch up",
        )
        host.configure("ip", f"address add {host.address}/24 dev eth0", "link set eth0 up")
        self.heal([host], self.values())

    def vanish(self, host):
        """Unplug a host and then halt it, so that none of its connections is ever closed."""
        self._switch.configure("ip", f"link delete to-{host.name}")
        host.halt()

    def cut(self, senders, receivers):
        """Lose every packet from the senders to the receivers, and tell nobody."""
        self._direct(senders, receivers, lambda _: _SWITCH_MAC)

    def heal(self, senders, receivers):
        self._direct(senders, receivers, lambda receiver: receiver.mac)

    def throttle(self, host, rate, sending=True, receiving=True):
        """Limit the host's link to a `rate` such as "100mbit". None lifts the limit."""
        queue = f"tbf rate {rate} burst 32kb latency 50ms" if rate else "pfifo"
        if sending:
            host.configure("tc", f"qdisc replace dev eth0 root {queue}")
        if receiving:
            self._switch.configure("tc", f"qdisc replace dev to-{host.name} root {queue}")

    def _direct(self, senders, receivers, mac_of):
        """Hosts have fixed tables of their neighbours, so no failed look-up gives a fault away."""
        for sender in senders:
            others = [receiver for receiver in receivers if receiver is not sender]
            entry = "neighbour replace {} lladdr {} dev eth0 nud permanent"
            sender.configure("ip", *(entry.format(to.address, mac_of(to)) for to in others))
