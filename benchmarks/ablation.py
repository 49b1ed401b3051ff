"""What the two papers' additions gain `nano`, at equal steps and seed.

python benchmarks/ablation.py DOTA_FOLDER OUTPUT [--steps N]

Run it again to go on after an interruption.
"""

import argparse
import subprocess
from pathlib import Path

from skewbox.model.engine.run import CHECKPOINT_FILE
from skewbox.model.store.card import CARD_FILE, read_card

# A name, then --dual-domain, --eupea and --seed. The last shows the noise.
ARMS = [
    ("Baseline", "none", "none", 0),
    ("Dual-domain block", "full", "none", 0),
    ("EuPea", "none", "full", 0),
    ("Both", "full", "full", 0),
    ("Baseline, another seed", "none", "none", 1),
]


def trained(data, folder, settings):
    command = ["skewbox", "train", "--data", data, "-o", folder]
    if (folder / CHECKPOINT_FILE).exists():
        subprocess.run([*command, "--resume"], check=True)
    elif not (folder / CARD_FILE).exists():
        subprocess.run([*command, *map(str, settings)], check=True)
    return read_card(folder).accuracy


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("output", type=Path)
    parser.add_argument("--steps", type=int, default=1600)
    arguments = parser.parse_args()
    rows = ["| Arm | Common classes | All | small-vehicle |", "|---|---|---|---|"]
    for name, dual_domain, eupea, seed in ARMS:
        settings = ["--dual-domain", dual_domain, "--eupea", eupea, "--seed", seed]
        folder = arguments.output / f"{dual_domain}-{eupea}-{seed}"
        scores = trained(arguments.data, folder, [*settings, "--steps", arguments.steps])
        figures = scores.common_map50, scores.map50, scores.ap50["small-vehicle"]
        rows.append(f"| {name} | {' | '.join(f'{figure:.1f}' for figure in figures)} |")
    print("\n".join(rows))


if __name__ == "__main__":
    main()
