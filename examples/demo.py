"""`rtj demo`: train the GPT example on a sandbox, kill a rank, preempt a node, slow another, and report the cost."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from rtj.sandbox import Sandbox, SandboxError

JOB = Path(__file__).parent / "gpt/job.yaml"
# Run rtj through this interpreter: after `pip install --user`, its script is not in the interpreter's folder.
RTJ = (sys.executable, "-P", "-c", "from rtj.cli.main import main; main()")
NOTICE_SECONDS = 20
SLOW_SPEED = 0.15  # the example pads its steps with sleep, which would hide a milder slowdown
TIMEOUT_SECONDS = 300

# This runs in a pod. Under torchrun, a rank's command line is `python -u SCRIPT`.
KILL_THE_RANK = """
import glob, os
for path in glob.glob("/proc/[0-9]*/cmdline"):
    if open(path).read().split("\\0")[1:3] == ["-u", "/examples/gpt/train.py"]:
        os.kill(int(path.split("/")[2]), 9)
"""

Status = dict[str, Any]
console = Console(highlight=False, markup=False, soft_wrap=True)
started = time.monotonic()


def log(text: str, style: str | None = None) -> None:
    console.print(f"{time.monotonic() - started:4.0f} s  {text}", style=style)


class Demo:
    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox
        self.closing_message = ""
        self._streams: list[subprocess.Popen[str]] = []

    def run(self) -> None:
        self.sandbox.up(nodes=5, report=log)
        self.train()
        self.report()

    def train(self) -> None:
        """Run the job through the three faults, waiting for it to recover from each."""
        log("kubectl apply -f examples/gpt/job.yaml", "bold")
        self.sandbox.kubectl("apply", "--filename", JOB)
        faster_scores = {"spec": {"stragglers": {"reportInterval": "2s"}}}
        self.sandbox.kubectl("patch", "rtj", "gpt", "--type=merge", f"--patch={json.dumps(faster_scores)}")
        events = ("get", "events", "--watch", "--field-selector=involvedObject.name=gpt,reason!=CheckpointSaved")
        self.stream_kubectl("cyan", *events, '--output=jsonpath={.reason}: {.message}{"\\n"}')
        self.wait_for_status(lambda status: status.get("phase") == "Running")
        self.stream_kubectl(None, "logs", "--follow", self.pod(0)["metadata"]["name"])

        self.wait_for_status(lambda status: status.get("step", 0) >= 80)
        log("FAULT: killing rank 1", "bold red")
        self.sandbox.kubectl("exec", self.pod(1)["metadata"]["name"], "--", "python", "-c", KILL_THE_RANK)
        recovered_at = self.wait_for_status(lambda status: has_recovered(status, incidents=1))["step"]

        self.wait_for_status(lambda status: status["step"] >= recovered_at + 30)
        node = self.pod(2)["spec"]["nodeName"]
        log(f"FAULT: preempting {node}, with {NOTICE_SECONDS} s of notice", "bold red")
        self.sandbox.faults.preempt(node, NOTICE_SECONDS)
        log(f"FAULT: {node} has lost power", "bold red")

        self.wait_for_status(lambda status: has_recovered(status, incidents=2))
        node = self.pod(1)["spec"]["nodeName"]
        log(f"FAULT: slowing {node} to {SLOW_SPEED:.0%} of its speed", "bold red")
        self.sandbox.faults.slow(node, SLOW_SPEED)

        status = self.wait_for_status(
            lambda status: status["phase"] == "Succeeded" and has_recovered(status, incidents=3)
        )
        table = self.sandbox.kubectl("get", "rtj", "gpt")
        self.stop_streams()
        summarise(status, table)

    def report(self) -> None:
        log("rtj report gpt", "bold")
        done = subprocess.run(
            [*RTJ, "report", "gpt"], env=os.environ | self.sandbox.env(), capture_output=True, text=True
        )
        if done.returncode:
            raise SandboxError(f"The report could not be written: {done.stderr}")
        self.closing_message = f"{done.stdout.strip()}\nOpen it in a browser to see what happened, and what it cost."

    def pod(self, node_rank: int) -> dict[str, Any]:
        selector = f"--selector=rtj.dev/job-name=gpt,rtj.dev/node-rank={node_rank}"
        return json.loads(self.sandbox.kubectl("get", "pods", selector, "--output=json"))["items"][0]

    def wait_for_status(self, condition: Callable[[Status], bool]) -> Status:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while True:
            status = json.loads(self.sandbox.kubectl("get", "rtj", "gpt", "--output=json")).get("status", {})
            if condition(status):
                return status
            if "completionTime" in status or time.monotonic() > deadline:
                raise SandboxError(f"The demo went wrong. The job's status:\n{json.dumps(status, indent=2)}")
            time.sleep(1)

    def stream_kubectl(self, style: str | None, *arguments: str) -> None:
        """Run kubectl in the background and print its lines. Without a `style`, print only those about training."""
        process = subprocess.Popen(
            ["kubectl", *arguments], env=os.environ | self.sandbox.env(), stdout=subprocess.PIPE, text=True
        )
        self._streams.append(process)

        def show() -> None:
            for line in process.stdout or ():
                if style or line.startswith(("step ", "weights ")):
                    log(line.rstrip(), style)

        threading.Thread(target=show, daemon=True).start()

    def stop_streams(self) -> None:
        for process in self._streams:
            process.kill()
            process.wait()


def has_recovered(status: Status, incidents: int) -> bool:
    return sum("downtimeSeconds" in incident for incident in status["incidents"]) >= incidents


def summarise(status: Status, job_table: str) -> None:
    incidents = Table("Incident", "Rank", "Node", "Action", "Steps lost", "Downtime", box=None, pad_edge=False)
    for incident in status["incidents"]:
        cells = (str(incident.get(key, "")) for key in ("kind", "rank", "node", "action", "stepsLost"))
        incidents.add_row(*cells, f"{incident.get('downtimeSeconds', 0)} s")
    console.print(f"\n{job_table}\n")
    console.print(incidents)
    console.print(f"\nSucceeded, with a goodput of {status['goodput']:.0%}.", style="bold green")
    console.print("That counts the first start and three faults against a run of under two minutes.")


def main() -> int:
    ending_signals = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    for number in ending_signals:
        signal.signal(number, signal.default_int_handler)
    demo = Demo(Sandbox(tempfile.mkdtemp(prefix="rtj-demo-")))
    try:
        demo.run()
        return 0
    except SandboxError as error:
        console.print(str(error), style="red")
        return 1
    except KeyboardInterrupt:
        return 130
    finally:
        for number in ending_signals:
            signal.signal(number, signal.SIG_IGN)
        demo.stop_streams()
        demo.sandbox.down(purge=True)
        log("The sandbox is removed.")
        if demo.closing_message:
            console.print(f"\n{demo.closing_message}", style="bold")


if __name__ == "__main__":
    sys.exit(main())
