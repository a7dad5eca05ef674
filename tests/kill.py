"""Kills every recipe's demo with SIGKILL at random moments, and compares the end with that of an unbroken run.

.venv/bin/python tests/kill.py [--kills 20] [--ranks 2] [recipe ...]
"""

import argparse
import random
import re
import signal
import sys
import tempfile
import time
from pathlib import Path


def kill_often(recipe, folder, flags, kills, steps, seed, ranks=1):
    """Returns how many of the starts were killed before they could finish."""
    from harness import demo

    chance, killed = random.Random(seed), 0
    for number in range(kills):
        job = demo(recipe, folder, flags, ranks=ranks)
        goal = 0 if chance.random() < 0.2 else chance.randint(1, max(1, steps * (number + 1) // (kills + 1)))
        while None in job.codes and max(map(int, re.findall(r"step (\d+)/", job.output)), default=0) < goal:
            time.sleep(0.002)
        time.sleep(chance.uniform(0, 0.05 if goal else 0.3))  # during an update, a save, an evaluation or the start
        job.kill()
        assert set(job.wait().codes) <= {0, -signal.SIGKILL} or ranks > 1, job.output
        killed += -signal.SIGKILL in job.codes
    return killed


def main():
    sys.path.insert(0, str(Path(__file__).parents[1]))
    import conftest  # noqa: F401 (the tests' environment)
    from harness import RECIPES, assert_identical, demo, evaluation

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipes", nargs="*", default=list(RECIPES))
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    args = parser.parse_args()
    for name in args.recipes:
        recipe, steps = RECIPES[name], 3 * args.kills
        flags = f"--steps {steps} --save_every 2 --eval_every 5 --workers 1"
        with tempfile.TemporaryDirectory() as scratch:
            whole, broken = Path(scratch, "whole"), Path(scratch, "broken")
            demo(recipe, whole, flags, ranks=args.ranks).succeeds()
            killed = kill_often(recipe, broken, flags, args.kills, steps, args.seed, args.ranks)
            demo(recipe, broken, flags, ranks=args.ranks).succeeds()
            assert_identical(broken, whole)
            assert evaluation(broken) == evaluation(whole)
        print(f"{name}: bit-identical after {killed} kills (--seed {args.seed})", flush=True)


if __name__ == "__main__":
    main()
