"""A DDP job in which something happens to rank 1 at step 10 of the first start. `argv[1]` names what."""

import http.server
import os
import sys
import threading
import time
import urllib.request
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset

from trainer_sidecar import Training

CASE, STEPS, STALL_SECONDS = sys.argv[1], 20, 30
RANK = int(os.environ["RANK"])
IS_VICTIM = RANK == 1 and not Path("struck").exists()
first, second, finished = threading.Lock(), threading.Lock(), threading.Event()


class Service(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        time.sleep(STALL_SECONDS)
        self.send_response(200)
        self.end_headers()

    def do_PUT(self):
        for _ in range(10 * STALL_SECONDS):
            self.rfile.read(100_000)
            time.sleep(0.1)
        self.send_response(200)
        self.end_headers()


def call(data=None):
    request = urllib.request.Request(f"http://127.0.0.1:{port[0]}", data, method="PUT" if data else "GET")
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).read()


def hold(lock, then):
    with lock:
        time.sleep(0.2)
        then()


def monitor():
    while not finished.wait(1):
        pass


def deadlock():
    threading.Thread(target=hold, args=(second, lambda: hold(first, print)), daemon=True).start()
    hold(first, lambda: hold(second, print))


def wait_behind_a_read():
    threading.Thread(target=hold, args=(first, call)).start()
    time.sleep(0.1)
    hold(first, print)


def fail():
    raise RuntimeError("out of luck")


class Rows(Dataset):
    def __len__(self):
        return 1000

    def __getitem__(self, index):
        if index == 10 and IS_VICTIM and CASE.startswith("worker"):
            strike()
        return torch.ones(4)


def strike():
    Path("struck").write_text(str(time.time()))
    {
        "sleep": lambda: time.sleep(STALL_SECONDS),
        "call": call,
        "upload": lambda: call(bytes(STALL_SECONDS * 10**6)),
        "lock": wait_behind_a_read,
        "deadlock": deadlock,
        "event": threading.Event().wait,
        "mismatch": lambda: dist.recv(torch.ones(1), 0),
        "raise": fail,
        "exit": lambda: sys.exit(3),
        "save": lambda: time.sleep(10**6),
    }[CASE.removeprefix("worker-")]()
    Path("came-back").touch()


dist.init_process_group("gloo")
port = [None]
if RANK == 0:
    server = http.server.HTTPServer(("127.0.0.1", 0), Service)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    port = [server.server_port]
dist.broadcast_object_list(port)
if CASE in ("deadlock", "mismatch", "raise", "exit"):
    threading.Thread(target=monitor).start()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
loader = DataLoader(Rows(), num_workers=1, multiprocessing_context="fork")
with Training(state={"model": model, "optimizer": optimizer}, data=loader, path="checkpoints") as training:
    for batch in training.batches(STEPS):
        model(batch).sum().backward()
        optimizer.step()
        if CASE == "save" and training.step == 8:
            training.save()
        if training.step == (8 if CASE == "save" else 10) and IS_VICTIM and not CASE.startswith("worker"):
            strike()
        if RANK == 1 and not IS_VICTIM and not Path("resumed").exists():
            Path("resumed").write_text(str(time.time()))
finished.set()
