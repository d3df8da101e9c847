"""Makes a failing program smaller, one statement at a time."""

from dataclasses import replace

from judge import judge
from program import names_in, split_assignment


def shrink(verdict, compare):
    """The verdict of a smaller program that still has a fault of the same kind."""
    (program,) = verdict.programs
    for statement in reversed(program.statements):
        if statement not in verdict.programs[0].statements:
            continue
        smaller = _without(verdict.programs[0], statement)
        if smaller.outputs:
            (candidate,) = judge([smaller], compare)
            verdict = candidate if _kinds(candidate) & _kinds(verdict) else verdict
    return verdict


def _kinds(verdict):
    return {place.split()[0] for place in verdict.faults}


def _without(program, unwanted):
    """The program less a statement and all that needs it. What they alone read is returned."""
    kept, gone, orphans = [], set(), set()
    for statement in program.statements:
        defined, rest = split_assignment(statement)
        if statement == unwanted or names_in(rest) & gone:
            gone.update(defined)
            orphans |= {name for name in names_in(rest) if name.startswith("t")}
        else:
            kept.append(statement)
    read = names_in(*(split_assignment(each)[1] for each in kept))
    names = dict.fromkeys([*program.outputs, *sorted(orphans - read)])
    outputs = tuple(name for name in names if name not in gone)
    return replace(program, statements=tuple(kept), outputs=outputs).without_unused_inputs()
