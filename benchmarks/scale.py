"""The controller with 50, 500 and 5,000 simulated nodes of ten volumes each, and among others' pods.

Each node renews its Lease every 10 s and answers probes. isattached comes once a minute for each volume.
"""

import json
import os
import socket
import time
from pathlib import Path

from benchmarks import results
from benchmarks.simulated import DRIVER, Simulation, spread
from flexdriver.flex.paths import SOCKET_NAME, driver_folder
from tests.lab.machine import peak_memory
from tests.lab.waiting import wait_until

SIZES = (50, 500, 5000)
PER_NODE = 10
IDLE_SECONDS = 60
OTHER_PODS = 50_000


def asking(simulation):
    path = driver_folder(simulation.controller.plugins, DRIVER) / SOCKET_NAME

    def ask(pair):
        with socket.socket(socket.AF_UNIX) as client:
            client.connect(str(path))
            client.sendall(
                "\0".join(["1", "isattached", json.dumps({"volume": pair[0]}), pair[1], ""]).encode()
            )
            client.shutdown(socket.SHUT_WR)
            assert b'"attached":true' in client.recv(1000)

    return spread(
        ask, [(each, node) for node in simulation.nodes for each in simulation.volumes_of(node)], 60
    )


def usage(controller):
    """Return its CPU seconds and its peak memory in MiB."""
    process = Path(f"/proc/{controller.process.pid}")
    fields = (process / "stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK"), peak_memory(process)


def measure(simulation, count):
    simulation.add_nodes(range(len(simulation.nodes), count))
    controller, ready = simulation.controller, simulation.start_controller()
    with simulation.renewing(10), asking(simulation):
        time.sleep(15)
        cpu_before, _ = usage(controller)
        time.sleep(IDLE_SECONDS)
        cpu, memory = usage(controller)
    controller.kill()
    idle = 100 * (cpu - cpu_before) / IDLE_SECONDS
    print(f"{count} nodes: ready in {ready:.1f} s, peak {memory:.0f} MiB, idle at {idle:.1f}% of a core")
    return ready, memory, idle


def measure_among_others(simulation):
    """One in ten has a claim, as of another driver. The API server's restart brings a relist."""
    simulation.add_nodes(range(SIZES[0]))
    pods = [(f"other{number}", simulation.nodes[number % SIZES[0]]) for number in range(OTHER_PODS)]
    for claims, share in (["the-name"], pods[: OTHER_PODS // 10]), ([], pods[OTHER_PODS // 10 :]):
        simulation.copy(simulation.pod(claims, annotations={"example.com/big": "x" * 10_000}), share)
    controller, ready = simulation.controller, simulation.start_controller()
    simulation.cluster.stop_api_server()
    wait_until(lambda: not controller.is_ready(), "the controller to lose its watches")
    simulation.cluster.start_api_server()
    wait_until(controller.is_ready, "the controller to list everything again", 900, 1)
    memory = usage(controller)[1]
    print(f"among {OTHER_PODS} other pods: ready in {ready:.1f} s, peak {memory:.0f} MiB")
    return memory


def main():
    with Simulation.start(PER_NODE) as simulation:
        among_others = measure_among_others(simulation)
    with Simulation.start(PER_NODE) as simulation:
        measured = [measure(simulation, count) for count in SIZES]
    targets = {
        "Controller among 50,000 other pods, MiB": (among_others, 150),
        "Controller at 500 nodes, MiB": (measured[1][1], 300),
        "Controller at 500 nodes, idle, % of a core": (measured[1][2], 10),
    }
    for step, most in (1, 12), (2, 10):
        for what, small, large in zip(
            ("time to ready", "memory", "idle CPU"), *measured[step - 1 : step + 1], strict=True
        ):
            targets[f"{SIZES[step]:,} nodes / {SIZES[step - 1]}: {what}"] = (large / small, most)
    results.save("scale", targets)


if __name__ == "__main__":
    main()
