"""Runs one workload: makes its operands, races matmill against the peers, and checks it."""

from __future__ import annotations

from functools import partial

from matmill.bench.machine import Machine
from matmill.bench.operands import Operands
from matmill.bench.programs import WholeProgram, run_program
from matmill.bench.reference import Reference
from matmill.bench.results import Result
from matmill.bench.timing import Contender, Pace, describe, race
from matmill.bench.trial import Scenario, Trial, peer_product, product_trial
from matmill.bench.workloads import Workload
from matmill.dtypes import is_integer
from matmill.strategies import Strategy


def measure(workload: Workload, machine: Machine, pace: Pace, strategy: Strategy | None) -> Result:
    """A failure is recorded in the result, so that the rows after it still run."""
    result = Result(workload)
    try:
        for library in (machine.holder, *machine.peers.values()):
            library.release()
        if workload.peer and workload.peer not in machine.peers:
            result.check, result.note = "refuses", f"its peer, {workload.peer}, is absent"
        elif isinstance(workload, WholeProgram):
            run_program(result, workload, machine)
        elif isinstance(workload, Scenario):
            with workload.stage(workload, machine) as trial:
                _run(result, trial, machine, pace)
        else:
            _run_product(result, machine, pace, strategy)
    except Exception as error:
        result.check, result.note = "failed", describe(error)
    return result


def _run_product(result: Result, machine: Machine, pace: Pace, strategy: Strategy | None) -> None:
    workload = result.workload
    result.floor = workload.bytes_moved / machine.copy_rate
    given = {"dtype": workload.widened, "strategy": strategy}
    options = {name: value for name, value in given.items() if value is not None}
    operands = Operands(workload, machine.holder)
    trial = product_trial(operands, **options, **machine.options)
    for name in machine.peers:
        trial.add_peer(machine, name, partial(peer_product, operands=operands))
    try:
        trial.strategy()
    except ValueError as error:
        if strategy is None:
            raise
        result.check, result.note = "refuses", str(error)
        return
    _run(result, trial, machine, pace)
    if result.check == "ok" and not is_integer(workload.out_dtype):
        _find_errors(result, trial, operands, machine)


def _run(result: Result, trial: Trial, machine: Machine, pace: Pace) -> None:
    result.strategy = trial.strategy()
    _time(result, trial, machine, pace)
    if (settled := trial.strategy()) != result.strategy:
        # A kernel that is slow to load is taken only once calls have repaid it: now it is warm.
        result.strategy = settled
        _time(result, trial, machine, pace)
    if result.seconds is not None:
        fault = trial.fault()
        result.check, result.note = ("wrong", fault) if fault else ("ok", trial.note)


def _time(result: Result, trial: Trial, machine: Machine, pace: Pace) -> None:
    ours = Contender(*trial.ours)
    peers, refusals = {}, {}
    for name, make in trial.rivals.items():
        try:
            peers[name] = Contender(*make())
        except Exception as error:
            refusals[name] = describe(error)
    machine.holder.wait(None)
    race(ours, list(peers.values()), pace)
    result.refusals = refusals | {name: c.failure for name, c in peers.items() if c.failure}
    result.peer_seconds = {name: c.seconds for name, c in peers.items() if not c.failure}
    result.seconds, result.note = (None, ours.failure) if ours.failure else (ours.seconds, "")


def _find_errors(result: Result, trial: Trial, operands: Operands, machine: Machine) -> None:
    reference = Reference(operands)
    result.error = reference.error(trial.ours.run())
    if result.best_peer:
        peer = machine.peers[result.best_peer]
        try:
            theirs = machine.holder.adopt(peer_product(peer, operands).run(), peer)
            result.peer_error = reference.error(theirs)
        except Exception as error:
            result.note = f"{peer.name}'s error was not measured ({describe(error)})"
