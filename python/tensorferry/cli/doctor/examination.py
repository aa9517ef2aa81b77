"""The doctor's round of one machine."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Callable

from tensorferry import Error
from tensorferry.cli.doctor import host, nics, settings, ucx
from tensorferry.cli.doctor.command import PEER_PATHS
from tensorferry.cli.doctor.gpus import describe_gpu
from tensorferry.cli.doctor.probe import Probe
from tensorferry.cli.doctor.report import Finding, Report
from tensorferry.cli.doctor.trials import Trials, failed
from tensorferry.cli.failure import CommandFailed


def _check_settings(probe: Probe) -> list[Finding]:
    try:
        probe.call("check_settings")
    except (Error, CommandFailed) as error:
        return [failed("settings", f"no agent can start: {error}")]
    findings = [
        Finding("settings", "warning", line.partition("]: ")[2], "Correct or unset it.")
        for line in probe.take_output()
        if line.startswith("tensorferry warning [settings]")
    ]
    if (bind := settings.value("bind")).startswith("127.") or bind in ("::1", "lo", "localhost"):
        advice = "Unset it, or name the interface that they reach."
        findings.append(Finding("settings", "warning", f"TENSORFERRY_BIND={bind} shuts out other hosts", advice))
    return findings or [Finding("settings", "ok", "an agent starts with these TENSORFERRY_* variables")]


def _describe_machine(trials: Trials) -> list[Finding]:
    def ask(subject: str, question: Callable[..., list[Finding]], *arguments: object) -> list[Finding]:
        try:
            return list(trials.probe.run(question, *arguments))
        except CommandFailed as error:
            return [failed(subject, str(error))]

    ports: list[nics.Port] = []
    with contextlib.suppress(CommandFailed):  # The list of NICs then says why.
        ports = trials.probe.run(nics.rdma_ports)
    has_rdma = any(port.is_usable for port in ports)
    findings = [] if trials.gpus.cards else [trials.gpus.absence("GPU")]
    for number, card in enumerate(trials.gpus.cards):
        paired = trials.paired_ports(number) if has_rdma and trials.loaded_ucx else []
        findings.append(describe_gpu(number, card, [port for port in ports if port.name in paired]))
    return [
        *findings,
        *ask("NICs", nics.describe_nics),
        *ask("UCX", ucx.describe_copies, trials.loaded_ucx, ports),
        *ucx.describe_variables(ports),
        *ask("limits", host.describe_host, has_rdma),
    ]


def examine(required: list[str], options: argparse.Namespace) -> Report:
    names = required or list(PEER_PATHS)
    report = Report()
    with contextlib.ExitStack() as stack:
        trials = Trials(options.timeout, stack)
        trials.start_for(names[0])
        checked = _check_settings(trials.probe)
        for name in names:
            if not checked[0].works:
                report.paths.append(Finding(name, "failed", checked[0].detail, checked[0].advice))
            elif name in PEER_PATHS:
                report.paths.append(trials.try_path(name))
            else:
                report.paths.append(Finding(name, "failed", "this build has no storage paths"))
        if not required:
            report.machine = checked + _describe_machine(trials)
    report.require(required)
    if not required:
        report.failures += trials.wrong_bytes if any(path.works for path in report.paths) else ["no path works"]
    return report
