"""Whether a decision is an alert, and whether the receiver is to hear of it."""

from collections.abc import Collection
from typing import NamedTuple

from msgspec.structs import replace

from wardwire.engine.registry import Deployment
from wardwire.models.contract import Arrays
from wardwire.timeline.instants import HOUR, Instant
from wardwire.timeline.results import Decision, Dilution, Result, Risk, Withdrawn

CHANGED = Withdrawn("a fact behind it has changed")
_NO_INSTRUCTION = (1, None)


class Verdict(NamedTuple):
    decision: Decision
    arrays: Arrays
    is_news: bool  # whether the receiver is to hear of it
    is_retraction: bool = False  # it puts right something that was said, so it goes whatever the mode or the time
    entries: Collection[int] = ()  # of the journal, that it rests on
    displaces: Decision | None = None  # what it takes off another patient's chart


def instruction(result: Result) -> tuple[int, int | None]:
    return (result.factor, result.by_hand) if isinstance(result, Dilution) else _NO_INSTRUCTION


def announce(
    deployment: Deployment, decision: Decision, arrays: Arrays, before: Decision | None, now: Instant
) -> Verdict:
    """`before` is the episode's last decision. `now` is the time outside, which in a backlog is later than this one."""
    is_alert = _is_alert(deployment, decision, before)
    alerted_at = decision.decided_at if is_alert else before.alerted_at if before else None
    decision = replace(decision, is_alert=is_alert, alerted_at=alerted_at, diluted=before.diluted if before else 1)
    is_wanted = is_alert or not (decision.is_instruction or deployment.model.settings.send == "alerts")
    may_go = is_wanted and deployment.mode == "live" and decision.expires_at > now
    told = before if before and decision.amends and before.is_told else None
    if decision.is_instruction:
        old, new = instruction(told.result) if told else _NO_INSTRUCTION, instruction(decision.result)
        new = new if may_go or new == old else _NO_INSTRUCTION
        # Never lowered: taking an instruction back may come too late for the tube.
        decision = replace(decision, is_told=new != _NO_INSTRUCTION, diluted=max(decision.diluted, new[0]))
        return Verdict(decision, arrays, new != old, is_retraction=new == _NO_INSTRUCTION)
    if told is None:
        return Verdict(replace(decision, is_told=may_go), arrays, may_go)
    is_repeat = told.result == decision.result and told.person.name == decision.person.name
    if deployment.mode != "live" and not is_repeat:
        decision = replace(decision, result=CHANGED, is_alert=False)
    return Verdict(replace(decision, is_told=True), arrays, not is_repeat, isinstance(decision.result, Withdrawn))


def _is_alert(deployment: Deployment, decision: Decision, before: Decision | None) -> bool:
    """The cool-down is counted from a stored decision, so a restart does not end it."""
    result, bundle = decision.result, deployment.bundle
    if not isinstance(result, Risk) or bundle is None:
        return instruction(result) != _NO_INSTRUCTION
    if result.probability < bundle.manifest.parameters["threshold"]:
        return False
    if before is None or before.alerted_at is None or (decision.amends and before.is_alert):
        return True
    return bool(decision.decided_at - before.alerted_at >= deployment.model.settings.cooldown_hours * HOUR)
