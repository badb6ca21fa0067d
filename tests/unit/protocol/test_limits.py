"""Each reader in the pod refuses what is too long, with far less memory and time than reading it would take."""

from tests.capped import run_capped

FLOOD = """
    import contextlib, socket, threading

    def flood(connect):
        def pour():
            with contextlib.suppress(OSError), connect() as connection:
                for _ in range(4096):
                    connection.sendall(b"x" * 65536)
                connection.sendall(b'\\n{"version": 1, "type": "SaveSettings", "keep": 7}\\n')
        threading.Thread(target=pour, daemon=True).start()

    def refusal(function, *arguments):
        try:
            function(*arguments)
        except (Exception, SystemExit) as error:
            return f"{type(error).__name__}: {error}"
"""


def test_files(tmp_path):
    code = f"""
        import os
        from pathlib import Path
        from trainer_sidecar.checkpoint.manifest import verify_file
        from trainer_sidecar.checkpoint.commit import CheckpointFolder
        from trainer_sidecar.checkpoint.commit import CheckpointId
        from trainer_sidecar.checkpoint.manifest import FileRecord

        root = Path({str(tmp_path)!r})
        folder, checkpoint = CheckpointFolder(root), CheckpointId(1, 1)
        paths = [root / str(checkpoint) / "manifest.json", root / "epochs/000001.pin", root / "data"]

        def sparse(path):
            path.touch()
            os.truncate(path, 1 << 34)

        for make, why in (
            (sparse, "is longer than the limit of"),
            (os.mkfifo, "is not a regular file"),
            (lambda path: path.symlink_to("/dev/zero"), "is not a regular file"),
        ):
            for path in paths:
                path.parent.mkdir(exist_ok=True)
                make(path)
            assert f"DamagedError: manifest.json {{why}}" in refusal(folder.read_manifest, checkpoint)
            assert "DamagedError" in refusal(verify_file, folder.storage, FileRecord("data", 0, 0))
            assert folder.list().pins == {{}}
            for path in paths:
                path.unlink()
    """
    run_capped(code, setup=FLOOD, megabytes=64)


def test_sockets():
    code = """
        import asyncio, os, queue, tempfile
        from trainer_sidecar.training.supervisor_client import SupervisorConnection as Link
        from trainer_sidecar.protocol.rank import Hello
        from trainer_sidecar.supervisor.channel import Channel
        from trainer_sidecar.supervisor.bootstrap import fork_server
        from trainer_sidecar.supervisor.launchers import mpi_agents
        from trainer_sidecar.supervisor.launchers.mpi import CommandServer
        from trainer_sidecar.supervisor.output import Tee

        threading.stack_size(1 << 20)

        def flooded():
            ours, theirs = socket.socketpair()
            flood(lambda: theirs)
            return ours

        async def supervisor():
            closed = asyncio.Event()
            Channel(flooded(), [], None, lambda _: closed.set())
            await closed.wait()
            reader, writer = await asyncio.open_connection("127.0.0.1", CommandServer(lambda: "key", None).port)
            await reader.readline()
            with contextlib.suppress(ConnectionError):
                for _ in range(4096):
                    writer.write(b"x" * 65536)
                    await writer.drain()
                raise AssertionError("the shell took it all")

        os.dup2(1, 2)
        asyncio.run(supervisor())

        with flooded() as connection:
            assert "beyond the limit" in refusal(fork_server._receive, connection)

        with socket.create_server(("127.0.0.1", 0)) as listener:
            flood(lambda: listener.accept()[0])
            assert "beyond the limit" in refusal(mpi_agents.run_remotely, *listener.getsockname(), "key", "orted")

        with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"{folder}/socket")
            listener.listen()
            heard = queue.Queue()
            Link(f"{folder}/socket", Hello(1, 0, 1), heard.put)
            kept = listener.accept()[0]
            flood(kept.dup)
            assert heard.get().keep == 7

        tee = Tee(os.open(os.devnull, os.O_WRONLY))
        for _ in range(2048):
            os.write(tee.inlet, b"x" * 65536)
        assert len(tee.tail()) == 3000
    """
    assert "hung up on a message beyond the limits" in run_capped(code, setup=FLOOD, megabytes=96)


def test_what_other_ranks_send(tmp_path):
    setup = """
    import collections, os, pickle, struct, zlib
    from pathlib import Path
    from types import SimpleNamespace
    from trainer_sidecar.distributed import safe_pickle
    from trainer_sidecar.distributed.control_group import ControlGroup
    from trainer_sidecar.protocol.pod import SnapshotConfig
    from trainer_sidecar.checkpoint.memory import replication
    from trainer_sidecar.protocol.snapshot_slots import ShardHeader, SnapshotId
    from trainer_sidecar.protocol.snapshot_memory import ShmStore
    """
    code = f"""
        team = ControlGroup()
        done = SimpleNamespace(wait=lambda: None)
        for length in (1 << 40, -1):
            team._group = SimpleNamespace(recv=lambda into, *_: (into[0].fill_(length), done)[1])
            assert "the limit is" in refusal(team._receive, 1)

        safe_pickle.MAX_MESSAGE_BYTES, packer = 1 << 20, zlib.compressobj(1)
        packed = b"".join(packer.compress(bytes(1 << 20)) for _ in range(80)) + packer.flush()
        assert "beyond the limit" in refusal(safe_pickle.decompress_message, packed)

        def call(function, argument):
            return b"".join(pickle.dumps(each, 5)[:-1] for each in (function, (argument,))) + b"R."

        huge = struct.pack("<Q", 1 << 34)
        calls = call(bytes, 1 << 34), call(collections.deque, range(1 << 34))
        for content in (*calls, pickle.BYTEARRAY8 + huge, pickle.BINBYTES8 + huge, pickle.FRAME + huge):
            said = refusal(safe_pickle.load_plain_data, content)
            assert said.startswith("UnsafePickleError") and "MemoryError" not in said, said

        os.environ["MASTER_ADDR"] = "127.0.0.1"
        home = ShmStore(SnapshotConfig({str(tmp_path / "pod")!r}, "node", limit_bytes=1 << 20), Path("/checkpoints"))
        inlet = replication.ReplicaReceiver()
        inlet.start(home.replica_slots())
        outlet = replication.ReplicaSender(inlet.address)
        outlet.send(ShardHeader(SnapshotId(1, 1, 2, 0), 1, 0, 1 << 60, 0), memoryview(b""))
        assert outlet._connection.recv(1) == b"" and not any(home.path.iterdir())
    """
    run_capped(code, setup=FLOOD + setup, megabytes=64)
