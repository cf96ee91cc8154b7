"""Seeded synthetic runs, with and without leaks, and their replay through the leak rule."""

import math
import random
from dataclasses import dataclass

import numpy as np

from memwatch.rules.leak import LeakRule, forecast

MIB, GIB, DAY = 1 << 20, 1 << 30, 86400
FEWEST_STEPS, MOST_STEPS = 200, 10_000_000


@dataclass
class Run:
    steps: np.ndarray  # those at which the level is read
    levels: np.ndarray
    sizes: np.ndarray
    limit: int
    headroom: int  # with every healthy feature at its highest
    step_seconds: float
    features: dict
    leaked: np.ndarray


def log_uniform(rng, low, high):
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def warm_up(rng, steps, length):
    height, span = log_uniform(rng, 8 * MIB, 2 * GIB), rng.randint(2, 80)
    if rng.random() < 0.5:
        return height * (1 - np.exp(-3 * steps / span)), {}
    stride = rng.randint(1, 8)
    return height * np.minimum(steps // stride * stride / span, 1), {"ramp": height}


def sawtooth(rng, steps, length):
    height, epoch = log_uniform(rng, 8 * MIB, 2 * GIB), int(log_uniform(rng, 10, length / 2))
    return height * (steps % epoch) / epoch, {"ramp": height, "epoch": epoch}


def jumps(rng, steps, length):
    total = np.zeros(len(steps))
    for _ in range(rng.randint(1, 6)):
        start = rng.uniform(0, length)
        end = rng.uniform(start, length) if rng.random() < 0.25 else math.inf
        total += log_uniform(rng, 4 * MIB, GIB) * ((steps >= start) & (steps < end))
    return total, {}


def buffer(rng, steps, length):
    height, full_at = log_uniform(rng, 8 * MIB, 2 * GIB), rng.uniform(0.05, 0.7) * length
    return height * np.minimum(steps / full_at, 1), {"ramp": height}


def input_shares(rng, noise, steps, length, features):
    """Each step's input size, as a share of the largest."""
    shares = np.ones(len(steps))
    kind = rng.choice(["fixed", "fixed", "uniform", "buckets", "lognormal", "short last batch"])
    if kind == "uniform":
        shares = noise.uniform(rng.uniform(0.02, 0.8), 1, len(steps))
    elif kind == "buckets":
        shares = noise.choice(noise.uniform(0.1, 1, rng.randint(2, 8)), len(steps))
    elif kind == "lognormal":
        shares = np.minimum(noise.lognormal(-1.2, 0.5, len(steps)), 1)
    elif kind == "short last batch":
        shares[steps % int(log_uniform(rng, 10, length / 2)) == 0] = rng.uniform(0.1, 0.9)
    if kind != "fixed":
        features["shape noise"] = {"kind": kind}
    if rng.random() < 0.25:
        stages, first = rng.choice([3, 6, 12, 24, 1000]), rng.uniform(0.05, 0.5)
        progress = np.minimum(np.floor(steps / (rng.uniform(0.2, 1) * length) * stages) / stages, 1)
        shares = shares * (first + (1 - first) * progress)
        features["curriculum"] = {"stages": stages}
    return shares


def healthy_background(rng, length, most_readings):
    """A run longer than `most_readings` is read at random gaps, as slow sources are."""
    noise = np.random.default_rng(rng.getrandbits(32))
    gap = math.ceil(length / most_readings)
    steps = np.cumsum(noise.integers((gap + 1) // 2, gap + gap // 2 + 1, length // gap))
    features = {}
    shares = input_shares(rng, noise, steps, length, features)
    live, power = log_uniform(rng, MIB, 2 * GIB), rng.choice([1, 1, 1, 2])
    levels = live * shares**power + noise.uniform(0, log_uniform(rng, 512, 2 * MIB), len(steps))
    sizes = (shares * log_uniform(rng, 1e4, 1e8)).astype(np.int64)
    if rng.random() < 0.2:
        levels = np.concatenate([levels[:1], levels[:-1]])
        features["late outputs"] = {}
    elif "curriculum" not in features and rng.random() < 0.2:
        sizes[:] = 0
        features["unknown sizes"] = {}
    for feature, chance in ((warm_up, 0.6), (sawtooth, 0.3), (jumps, 0.4), (buffer, 0.1)):
        if rng.random() < chance:
            added, features[feature.__name__] = feature(rng, steps, length)
            levels += added
    limit = rng.choice([16, 24, 40, 80]) * GIB
    room = limit - levels.max()
    weights, headroom = room * rng.uniform(0.05, 0.2), int(room * rng.uniform(0.1, 0.75))
    return Run(steps, levels + weights, sizes, limit, headroom, log_uniform(rng, 0.005, 2), features, 0 * levels)


def healthy_run(seed, most_steps=MOST_STEPS, most_readings=5000):
    rng = random.Random(f"healthy {seed}")
    return healthy_background(rng, int(log_uniform(rng, FEWEST_STEPS, most_steps)), most_readings)


def leaking_run(seed, most_steps=MOST_STEPS, most_readings=5000):
    """Its leak would take all the headroom within a day. The run is cut when half has gone."""
    rng = random.Random(f"leaking {seed}")
    lifetime = int(log_uniform(rng, FEWEST_STEPS, most_steps))
    onset = int(rng.uniform(0, lifetime)) if rng.random() < 0.3 else 0
    run = healthy_background(rng, onset + lifetime // 2, most_readings)
    period = int(log_uniform(rng, 10, lifetime / 10)) if rng.random() < 0.3 else 1
    run.step_seconds = min(run.step_seconds, rng.uniform(0.5, 1) * DAY / lifetime)
    run.leaked = np.maximum(run.steps - onset, 0) // period * period * (run.headroom / lifetime)
    run.levels += run.leaked
    run.features["leak"] = {"onset": onset, "lifetime": lifetime, "period": period}
    return run


def replay(run):
    """Feeds a run to the rule as the agent does. Yields (reading's index, forecast or None) at each new verdict."""
    rule = LeakRule()
    rule.headroom = run.headroom
    readings = zip(run.steps.tolist(), run.levels.astype(np.int64).tolist(), run.sizes.tolist(), strict=True)
    for index, reading in enumerate(readings):
        if rule.observe(*reading):
            rule.headroom = run.headroom - int(run.leaked[index])
            yield index, rule.leak and forecast(rule.leak, rule.headroom, run.limit, run.step_seconds, None)


def score_healthy(run):
    forecasts = [ahead for _, ahead in replay(run)]
    return {
        "fired": bool(forecasts),
        "unresolved": bool(forecasts and forecasts[-1]),
        "warned": any(ahead and ahead.severity != "info" for ahead in forecasts),
    }


def score_leaking(run):
    """Judges the verdicts that stand when a tenth of the headroom is about to be gone, and when half is."""
    gone, verdicts = run.leaked / run.headroom, list(replay(run))
    index, early = next(((index, ahead) for index, ahead in verdicts[::-1] if gone[index] < 0.1), (None, None))
    late = verdicts[-1][1] if verdicts else None
    steps_left = early and run.features["leak"]["lifetime"] * (1 - gone[index])
    return {
        "warned by a tenth": bool(early and early.severity != "info"),
        "warned by half": bool(late and late.severity != "info"),
        "forecast error": early and abs(early.steps_to_oom / steps_left - 1),
    }
