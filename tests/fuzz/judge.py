"""Decides which differences from eager are fx_fusion's fault.

Throughout, `compare(programs, backend)` compiles the programs as one graph.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from compare import CRASH
from program import Program


@dataclass
class Verdict:
    """Of one program, or of several that only fail as one graph."""

    programs: list[Program]
    fused: set[str] = field(default_factory=set)
    faults: dict[str, str] = field(default_factory=dict)
    excused: dict[str, str] = field(default_factory=dict)  # stock Inductor has these too


def judge(programs, compare):
    """Verdicts that cover each program once."""
    outcomes = compare(programs, "fx_fusion")
    if len(programs) > 1 and CRASH in outcomes[0].differences:
        middle = len(programs) // 2
        halves = judge(programs[:middle], compare) + judge(programs[middle:], compare)
        if any(CRASH in each.faults | each.excused for each in halves):
            return halves
        together = _verdict(programs, outcomes[0], compare(programs, "inductor")[0])
        return [together] if together.faults else halves
    verdicts = []
    for program, ours in zip(programs, outcomes, strict=True):
        if not ours.differences:
            verdicts.append(Verdict([program], ours.fused))
            continue
        verdict = _verdict([program], ours, compare([program], "inductor")[0])
        if verdict.faults and len(programs) > 1:
            (alone,) = judge([program], compare)
            if not alone.faults:
                return _judge_as_one_graph(programs, outcomes, compare)
            verdict = alone
        verdicts.append(verdict)
    return verdicts


def _judge_as_one_graph(programs, outcomes, compare):
    stock = _stock_outcomes(programs, compare)
    verdicts = [_verdict([p], *pair) for p, *pair in zip(programs, outcomes, stock, strict=True)]
    faults = {
        f"{place} in {each.programs[0].name}": why
        for each in verdicts
        for place, why in each.faults.items()
    }
    return [Verdict(programs, faults=faults)] if faults else verdicts


def _stock_outcomes(programs, compare):
    """If some programs crash stock Inductor, it is asked about the graph of all the others."""
    whole = compare(programs, "inductor")
    if CRASH not in whole[0].differences:
        return whole
    sound = [each for each in programs if CRASH not in compare([each], "inductor")[0].differences]
    found = dict(zip(sound, compare(sound, "inductor"), strict=True)) if sound else {}
    return [found.get(each, crashed) for each, crashed in zip(programs, whole, strict=True)]


def _verdict(programs, ours, stock):
    """A difference is let off only if stock Inductor has that very one, in the same place."""
    verdict = Verdict(programs, ours.fused)
    for place, difference in ours.differences.items():
        is_excused = place in stock.differences and difference.is_like(stock.differences[place])
        (verdict.excused if is_excused else verdict.faults)[place] = difference.why
    return verdict
