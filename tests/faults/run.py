"""Rounds of three scans and one or two faults. The seed fixes the plan, not the timing."""

import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import combinations, islice

from tests.faults import checks, senders
from tests.faults.faults import (
    COMMON_FAULTS,
    DESTINATION_FAULTS,
    DISTRIBUTED_FAULTS,
    FAULTS,
    INJECTION_POINTS,
    get_component_index,
)
from tests.faults.site import LEASE_SECONDS, Site
from tests.support.environment import wait_until
from tests.support.patients import generate_patients
from tests.support.service import FINISHED_STATUSES

_SCANS_PER_ROUND = 3
_INTERRUPTIONS = {
    "cut an upload": ("http", senders.interrupt_upload),
    "cut an association": ("c-store", senders.interrupt_association),
}
_FIRST_INJECTION_POINTS = dict.fromkeys(DESTINATION_FAULTS, "delivering") | {
    "kill Redis": "arriving"
}


@dataclass(frozen=True)
class Round:
    faults: tuple[str, ...]
    """One, or two on different components, in the order in which they begin."""
    injection_point: str
    seconds: float


def plan_rounds(rng, *, distributed, cycle_count, pair_count):
    """Each cycle has every fault once, in a new order and at the next injection point.

    Then come `pair_count` different pairs, or every pair if there are fewer.
    """
    faults = [*COMMON_FAULTS, *(DISTRIBUTED_FAULTS if distributed else ()), *DESTINATION_FAULTS]
    for cycle in range(cycle_count):
        for fault in rng.sample([*faults, *_INTERRUPTIONS], len(faults) + len(_INTERRUPTIONS)):
            yield _create_round([fault], cycle, LEASE_SECONDS * rng.uniform(0.1, 3))
    pairs = [pair for pair in combinations(faults, 2) if _can_overlap(*pair)]
    for index, pair in enumerate(rng.sample(pairs, min(pair_count, len(pairs)))):
        yield _create_round(pair, index, LEASE_SECONDS * rng.uniform(0.1, 3))


def plan_short_rounds(rng, *, distributed):
    """Every fault once, and two at a time wherever a partner remains."""
    # Interruptions and the destination affect neither the database nor the queue.
    faults = [
        *COMMON_FAULTS,
        *(DISTRIBUTED_FAULTS if distributed else (*DESTINATION_FAULTS, *_INTERRUPTIONS)),
    ]
    rng.shuffle(faults)
    while faults:
        chosen = [faults.pop()]
        if partners := [fault for fault in faults if _can_overlap(chosen[0], fault)]:
            chosen.append(partners[0])
            faults.remove(partners[0])
        needs_duration = any(fault.startswith(("freeze", "fill")) for fault in chosen)
        yield _create_round(
            chosen, 0, LEASE_SECONDS * rng.uniform(0.1, 1.5) if needs_duration else 0.3
        )


def _can_overlap(first, second):
    if first in _INTERRUPTIONS or second in _INTERRUPTIONS:
        return False
    return get_component_index(first) != get_component_index(second)


def _create_round(faults, point_offset, seconds):
    if faults[0] in _INTERRUPTIONS:
        return Round(tuple(faults), "arriving", 0)
    points = list(INJECTION_POINTS)
    first_index = points.index(_FIRST_INJECTION_POINTS.get(faults[0], "contouring"))
    injection_point = points[(first_index + point_offset) % len(points)]
    return Round(tuple(sorted(faults, key=get_component_index)), injection_point, seconds)


def run_fault_injection(directory, rng, rounds, *, distributed, log):
    """Run `rounds` against a new site in `directory`, and return the violations."""
    patients, sent, violations = generate_patients(random.Random(rng.random())), [], []
    with (
        ThreadPoolExecutor(4 * _SCANS_PER_ROUND) as pool,
        Site(directory, distributed=distributed) as site,
    ):
        site.start()
        recorder = checks.OutcomeRecorder(site)
        for number, planned in enumerate(rounds, start=1):
            faults = " and ".join(planned.faults)
            log(f"{number}: {faults} while {planned.injection_point}, for {planned.seconds:.1f} s")
            earlier = list(sent)
            for patient in islice(patients, _SCANS_PER_ROUND):
                patient.protocol = senders.PROTOCOLS[len(sent) % len(senders.PROTOCOLS)]
                sent.append(patient)
                site.senders.append(
                    pool.submit(senders.send_until_acknowledged, site.service, patient)
                )
            _inject_fault(site, planned, random.Random(rng.random()), patients, sent)
            # This round's scans meet the next fault too, but older ones must have finished.
            if not _try_wait_until(
                lambda earlier=earlier: _have_finished(earlier, recorder.record_outcomes())
            ):
                violations.append(f"Scans were still unfinished long after round {number}.")
                break
        violations += [
            f"A sender failed: {error!r}"
            for sender in site.senders
            if (error := sender.exception())
        ]
        if not violations and not _try_wait_until(site.is_idle):
            violations.append("The service never became idle.")
        violations += checks.find_violations(site, recorder, sent)
        log(_format_summary(site, rounds[:number], sent))
    return violations


def _inject_fault(site, planned, rng, patients, sent):
    if planned.faults[0] in _INTERRUPTIONS:
        protocol, interrupt = _INTERRUPTIONS[planned.faults[0]]
        for patient, abandoned in zip(islice(patients, 2), (True, False), strict=True):
            patient.protocol, patient.abandoned = protocol, abandoned
            sent.append(patient)
            interrupt(site.service, patient, rng)
            if not abandoned:
                senders.send_until_acknowledged(site.service, patient)
        return
    with ExitStack() as active_faults:
        with INJECTION_POINTS[planned.injection_point](site, rng):
            for fault in planned.faults:
                active_faults.enter_context(FAULTS[fault](site))
        time.sleep(planned.seconds)


def _have_finished(sent, jobs):
    finished_ids = {job["patient_id"] for job in jobs if job["status"] in FINISHED_STATUSES}
    return all(
        patient.abandoned or (patient.acknowledged and patient.id in finished_ids)
        for patient in sent
    )


def _try_wait_until(condition):
    with suppress(AssertionError):
        return wait_until(condition, timeout_seconds=180, interval_seconds=0.3)
    return False


def _format_summary(site, rounds, sent):
    jobs = site.list_jobs()
    round_counts = Counter(len(planned.faults) for planned in rounds)
    statuses = Counter(job["status"] for job in jobs)
    return (
        f"{round_counts[1]} single faults and {round_counts[2]} pairs; "
        f"{sum(patient.acknowledged for patient in sent)} scans acknowledged and "
        f"{sum(patient.abandoned for patient in sent)} abandoned; "
        f"{len(jobs)} jobs {dict(statuses)}; "
        f"{sum(job['attempts'] > 1 for job in jobs)} jobs and "
        f"{sum(delivery['attempts'] > 1 for job in jobs for delivery in job['deliveries'])} "
        "deliveries took more than one attempt"
    )
