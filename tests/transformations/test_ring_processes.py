"""A ring of four devices in two processes, which `jax.distributed` joins on loopback."""

import contextlib
import socket
import subprocess
import sys
from pathlib import Path

from processes import child_environment

HERE = Path(__file__).parent
TIMEOUT_SECONDS = 240


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def test_results_and_gradients_across_two_processes(tmp_path):
    # gRPC would send even loopback traffic to a proxy.
    variables = child_environment(JAX_PLATFORMS="cpu").items()
    environment = {k: v for k, v in variables if not k.lower().endswith("_proxy")}
    command = [sys.executable, HERE / "ring_process.py", str(free_port())]
    logs = [tmp_path / f"{number}.log" for number in range(2)]
    with contextlib.ExitStack() as stack:
        processes = []
        for number, log in enumerate(logs):
            output = stack.enter_context(log.open("w"))
            process = subprocess.Popen(
                [*command, str(number)], env=environment, stdout=output, stderr=output
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        codes = [process.wait(TIMEOUT_SECONDS) for process in processes]
    printed = [log.read_text() for log in logs]
    assert codes == [0, 0], "\n".join(printed)
    assert all("checked k lse out pos_k pos_q q v" in text for text in printed)
