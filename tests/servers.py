"""Real servers on free loopback ports, which tests can freeze, kill and restart."""

import contextlib
import os
import pwd
import random
import select
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
import uuid
from collections import Counter
from pathlib import Path

import psycopg
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

ROOT = Path(__file__).parent.parent
_handed_out = set()


def program(name):
    debians = ["/usr/sbin", *map(str, sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True))]
    found = shutil.which(name, path=":".join([os.environ["PATH"], *debians]))
    assert found, f"{name} is not installed. scripts/test installs it."
    return found


def other_redis_programs():
    """Further servers that scripts/test has installed: a newer Redis, and Valkey."""
    found = [*(ROOT / ".servers").glob("redis/bin/redis-server"), *(ROOT / ".servers").glob("valkey/bin/valkey-server")]
    return [str(path) for path in found] or list(filter(None, [shutil.which("valkey-server")]))


def free_port():
    """Below the range that outgoing connections draw from, so that a killed server can come back on it."""
    while True:
        port = random.SystemRandom().randrange(10_000, 32_000)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            if port not in _handed_out:
                _handed_out.add(port)
                return port


def until(condition, timeout=15, pause=0.005):
    """Wait for something that another thread or process does. Returns the condition's value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s: line {condition.__code__.co_firstlineno}"
        time.sleep(pause)
    return value


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Process:
    user = None

    def __init__(self, command, port, env=None):
        self.port, self._command, self._env = port, [str(part) for part in command], env
        self.directory = getattr(self, "directory", None) or tempfile.mkdtemp(prefix="cacheguard-test-")
        self.start()

    def start(self):
        self.log = Path(self.directory) / "log"
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                self._command,
                cwd=self.directory,
                stdout=log,
                stderr=log,
                env=self._env,
                start_new_session=True,
                user=self.user,
            )
        until(lambda: not self.port or listening(self.port) or self.process.poll() is not None, 30)
        assert self.process.poll() is None, self.log.read_text()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.kill()
        shutil.rmtree(self.directory, ignore_errors=True)


class Redis(Process):
    def __init__(self, *options, binary=None, config=None, password=None):
        port, self.directory = free_port(), tempfile.mkdtemp(prefix="cacheguard-test-")
        Path(self.directory, "redis.conf").write_text(config or "")
        secret = ["--requirepass", password] if password else []
        command = [binary or program("redis-server"), "redis.conf", "--port", port, "--bind", "127.0.0.1"]
        plain = [] if "--sentinel" in options else ["--save", "", "--repl-diskless-sync-delay", "0"]
        super().__init__([*command, *plain, *secret, *options], port)
        self.url = f"redis://{f':{password}@' if password else ''}127.0.0.1:{port}/0"
        # One retry: a sentinel cuts off the clients of a replica that it promotes, the test's own among them.
        self.client = redis.Redis.from_url(self.url, protocol=2, retry=Retry(NoBackoff(), 1))

    def commands_run(self, *names):
        counts = self.client.info("commandstats")
        return sum(counts.get(f"cmdstat_{name}", {}).get("calls", 0) for name in names)


def replicating(replica):
    return replica.client.info("replication").get("master_link_status") == "up"


class SentinelSet(contextlib.ExitStack):
    """A primary, a replica and a sentinel."""

    def __init__(self):
        super().__init__()
        self.primary = self.enter_context(Redis())
        self.replica = self.enter_context(Redis("--replicaof", "127.0.0.1", self.primary.port))
        until(lambda: replicating(self.replica))
        lines = [f"monitor shop 127.0.0.1 {self.primary.port} 1", "down-after-milliseconds shop 1000"]
        config = "".join(f"sentinel {line}\n" for line in [*lines, "failover-timeout shop 3000"])
        self.sentinel = self.enter_context(Redis("--sentinel", config=config))
        until(lambda: [r for r in self.sentinel.client.sentinel_slaves("shop") if r["master-link-status"] == "ok"])
        self.url = f"redis+sentinel://127.0.0.1:{self.sentinel.port}/shop/0"

    def failed_over(self):
        return self.sentinel.client.sentinel_master("shop")["port"] == self.replica.port


class ClusterSet(contextlib.ExitStack):
    """Three primaries, and on request a replica of the first."""

    def __init__(self, replica=False):
        super().__init__()
        options = ["--cluster-enabled", "yes", "--cluster-require-full-coverage", "no", "--cluster-node-timeout", 1000]
        buses = [free_port() for _ in range(3 + replica)]
        self.nodes = [self.enter_context(Redis(*options, "--cluster-port", bus)) for bus in buses]
        for index, node in enumerate(self.nodes):
            self.ask(node, "SET-CONFIG-EPOCH", index + 1)
        for node, slots in zip(self.nodes, [(0, 5460), (5461, 10922), (10923, 16383)], strict=False):
            self.ask(node, "ADDSLOTSRANGE", *slots)
        for node in self.nodes[1:]:
            self.ask(node, "MEET", "127.0.0.1", self.nodes[0].port, buses[0])
        self.ids = [self.ask(node, "MYID").decode() for node in self.nodes]
        until(lambda: all(self._knows_all(node) for node in self.nodes), 30, 0.05)
        if replica:
            self.ask(self.nodes[3], "REPLICATE", self.ids[0])
            until(lambda: replicating(self.nodes[3]))
            until(lambda: all(b"slave" in self.ask(node, "NODES") for node in self.nodes))
        self.url = f"redis+cluster://{','.join(f'127.0.0.1:{node.port}' for node in self.nodes[:3])}"

    @staticmethod
    def ask(node, *command):
        return node.client.execute_command("CLUSTER", *command)

    def _knows_all(self, node):
        info, known = self.ask(node, "INFO"), self.ask(node, "NODES").decode()
        return b"state:ok" in info and b"slots_ok:16384" in info and all(each in known for each in self.ids)

    def move_slot(self, slot, source, target):
        """As redis-cli reshards: one key at a time, so that clients meet the slot half moved."""
        origin, destination = self.nodes[source], self.nodes[target]
        self.ask(destination, "SETSLOT", slot, "IMPORTING", self.ids[source])
        self.ask(origin, "SETSLOT", slot, "MIGRATING", self.ids[target])
        while keys := self.ask(origin, "GETKEYSINSLOT", slot, 1):
            origin.client.execute_command("MIGRATE", "127.0.0.1", destination.port, keys[0], 0, 5000, "REPLACE")
        for node in (destination, origin):
            self.ask(node, "SETSLOT", slot, "NODE", self.ids[target])


class Twemproxy(Process):
    def __init__(self, *backends):
        port, self.directory = free_port(), tempfile.mkdtemp(prefix="cacheguard-test-")
        lines = [f"listen: 127.0.0.1:{port}", "redis: true", 'hash_tag: "{}"', "hash: md5", "servers:"]
        # A server's name decides which keys it gets. Without one, its random port would.
        lines += [f"  - 127.0.0.1:{backend.port}:1 server{number}" for number, backend in enumerate(backends)]
        Path(self.directory, "proxy.yml").write_text("pool:\n" + "".join(f"  {line}\n" for line in lines))
        super().__init__([program("nutcracker"), "-c", "proxy.yml", "-a", "127.0.0.1", "-s", free_port()], port)
        self.url = f"redis://127.0.0.1:{port}"


class Etcd(Process):
    def __init__(self, name="default", peers=None):
        """`peers` maps the members of a cluster to their peer URLs."""
        port, peers = free_port(), peers or {name: f"http://127.0.0.1:{free_port()}"}
        self.url, own = f"http://127.0.0.1:{port}", peers[name]
        urls = ["--listen-client-urls", self.url, "--advertise-client-urls", self.url, "--listen-peer-urls", own]
        cluster = ["--initial-advertise-peer-urls", own, "--initial-cluster", ",".join(map("=".join, peers.items()))]
        super().__init__([program("etcd"), "--name", name, *urls, *cluster], port)
        if len(peers) == 1:
            until(self.is_ready)

    def is_ready(self):
        return "ready to serve client requests" in self.log.read_text()


class Postgres(Process):
    """Given a primary, it is a streaming replica of that."""

    user = pwd.getpwnam("nobody").pw_uid if os.geteuid() == 0 else None  # it refuses to run as root

    def __init__(self, primary=None):
        port, self.directory = free_port(), tempfile.mkdtemp(prefix="cacheguard-test-")
        os.chown(self.directory, self.user or -1, -1)
        tools = Path(program("initdb")).resolve().parent
        make = [tools / "initdb", "--auth=trust", "--encoding=UTF8", "--locale=C"]
        if primary:
            make = [tools / "pg_basebackup", "-R", "-c", "fast", "-h", "127.0.0.1", "-p", str(primary.port)]
        subprocess.run(
            [*make, "--no-sync", "-U", "shop", "-D", "data"], cwd=self.directory, user=self.user, check=True,
            capture_output=True,
        )  # fmt: skip
        options = ["-h", "127.0.0.1", "-p", port, "-k", "", "-F", "-c", "deadlock_timeout=100", "-N", 300]
        options += ["-c", "shared_preload_libraries=pg_stat_statements"]
        super().__init__([tools / "postgres", "-D", "data", *options], port)
        until(lambda: "ready to accept" in self.log.read_text())

    def url(self, name="postgres"):
        return f"postgresql://shop@127.0.0.1:{self.port}/{name}"

    def ask(self, sql):
        with psycopg.connect(self.url(), autocommit=True) as connection:
            cursor = connection.execute(sql)
            return cursor.description and cursor.fetchone()[0]

    def selects(self, database):
        """How often the server has run each SELECT there, but for its own checks of foreign keys."""
        self.ask("CREATE EXTENSION IF NOT EXISTS pg_stat_statements")
        ours = f"dbid = (SELECT oid FROM pg_database WHERE datname = '{database.rpartition('/')[2]}')"
        ours += " AND query NOT LIKE '%FOR KEY SHARE OF x'"
        calls = (
            f"SELECT query, sum(calls) FROM pg_stat_statements WHERE {ours} AND query ~* '^[\\s(]*select' GROUP BY 1"
        )
        return Counter(self.ask(f"SELECT json_object_agg(query, sum) FROM ({calls}) calls"))

    def new_database(self):
        self.ask(f"CREATE DATABASE {(name := f'shop_{uuid.uuid4().hex}')}")
        return self.url(name)

    def kill(self):
        """Its workers have process groups of their own, so it must end them itself."""
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGQUIT)
        self.process.wait()


class Network:
    """A way to a port on which each packet can be held up or lost. What was held up still arrives, as on a real one.

    `fate(packet, to_server)` gives the seconds to hold it, or None to close the connection instead.
    """

    def __init__(self, target_port, fate=lambda packet, to_server: 0):
        self.target_port, self.fate = target_port, fate
        self._listener, self._sockets = socket.create_server(("127.0.0.1", 0), backlog=512), set()
        self.port = self._listener.getsockname()[1]
        self.url = f"redis://127.0.0.1:{self.port}/0"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        while True:
            try:
                near = self._listener.accept()[0]
            except OSError:
                return
            try:
                far = socket.create_connection(("127.0.0.1", self.target_port))
            except OSError:
                near.close()
                continue
            self._sockets |= {near, far}
            threading.Thread(target=self._connect, args=(near, far), daemon=True).start()

    def _connect(self, near, far):
        with near, far, contextlib.suppress(OSError):
            for each in (near, far):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            replies = threading.Thread(target=self._carry, args=(far, near, False), daemon=True)
            replies.start()
            self._carry(near, far, True)
            replies.join()
        self._sockets -= {near, far}

    def _carry(self, source, sink, to_server):
        with contextlib.suppress(OSError):
            while (packet := source.recv(1 << 18)) and (delay := self.fate(packet, to_server)) is not None:
                time.sleep(delay)
                sink.sendall(packet)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for each in [self._listener, *self._sockets.copy()]:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()


class Cable:
    """Passes bytes on to a port until it is cut. Then it swallows them, and closes nothing."""

    def __init__(self, target_port):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.cut, self._open, self._target, self._peers = False, True, target_port, {}
        self._thread = threading.Thread(target=self._pump, daemon=True)
        self._thread.start()

    def _pump(self):
        while self._open:
            for ready in select.select([self._listener, *self._peers], [], [], 0.02)[0]:
                with contextlib.suppress(OSError, KeyError):
                    self._pass_on(ready)
        for each in [self._listener, *self._peers]:
            each.close()

    def _pass_on(self, ready):
        if ready is self._listener:
            near, far = ready.accept()[0], socket.create_connection(("127.0.0.1", self._target))
            self._peers.update({near: far, far: near})
            for each in (near, far):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        elif not (data := ready.recv(65536)):
            other = self._peers.pop(ready)
            del self._peers[other]
            ready.close()
            other.close()
        elif not self.cut:
            self._peers[ready].sendall(data)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._open = False
        self._thread.join()
