"""False-alarm rate and power of the control charts: `python -m benchmarks.control_limits`."""

from tests.support.agreement import DICE_DISTRIBUTIONS, simulate_detection, simulate_false_alarms

RUN_COUNT = 4000


def main() -> None:
    for name, draw_dice in DICE_DISTRIBUTIONS.items():
        print(
            f"{name}: false alarms in 100 cases {simulate_false_alarms(draw_dice, RUN_COUNT):.1%}"
        )
        for drop in (0.1, 0.2):
            for stable_count in (20, 100):
                rates = simulate_detection(
                    draw_dice, RUN_COUNT, drop=drop, stable_count=stable_count
                )
                print(
                    f"  Dice falls by {drop} after {stable_count} cases: "
                    f"found within 10 cases {rates[9]:.0%}, within 30 {rates[29]:.0%}"
                )


if __name__ == "__main__":
    main()
