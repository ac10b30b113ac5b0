"""What `--record` costs: two gateways that differ only in it take short runs in turn."""

import argparse
import contextlib
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from app.errors import DraftgateError
from app.measure.intervals import mean_ratio
from benchmarks.serving.measure import STREAMS, WARM_UP, in_turn, light_engine, measure_run
from testkit.servers import GATEWAY_DRAFTING, describe_hardware

TARGET = 0.99
_TURNS, _REQUESTS = 8, 256


def measure(args: argparse.Namespace, folder: Path) -> bool:
    plain, load = light_engine(folder)
    traffic = folder / "traffic"
    setups = {"off": plain, "on": replace(plain, flags=[*plain.flags, f"--record={traffic}"])}
    speeds, costs = [], []
    for number in range(args.rounds):
        with contextlib.ExitStack() as stack:
            servers = {}
            for name in in_turn(list(setups), number):
                (folder / name).mkdir(exist_ok=True)
                server = stack.enter_context(setups[name].start(GATEWAY_DRAFTING, folder / name))
                measure_run(server, GATEWAY_DRAFTING, WARM_UP, number, load, _REQUESTS, 64)
                servers[name] = server
            for turn in range(_TURNS * args.waves):
                rows = {
                    name: measure_run(
                        servers[name], GATEWAY_DRAFTING, STREAMS, number, load, _REQUESTS, 64
                    )
                    for name in in_turn(list(servers), turn)
                }
                speeds.append(rows["on"].tokens_per_second / rows["off"].tokens_per_second)
                costs.append((rows["off"].front_end_ms, rows["on"].front_end_ms))
    lines = sum(path.read_bytes().count(b"\n") for path in traffic.iterdir())
    if lines < (len(speeds) + args.rounds) * _REQUESTS:
        raise DraftgateError(f"Only {lines} requests were recorded, so the figure would flatter.")
    speed = mean_ratio(speeds)
    off, on = map(fmean, zip(*costs, strict=True))
    print(f"{describe_hardware()}, {len(speeds)} turns, {lines} records")
    print(f"Throughput, on ÷ off: {speed.value:.3f} ({speed.low:.3f} to {speed.high:.3f})")
    print(f"The front end's CPU time for a request: {off:.2f} ms off, and {on:.2f} ms on.")
    return speed.value >= TARGET
