"""The main job: 24 tasks of 10 to 60% of a card, in no order."""

import random

CARD_BYTES = 2400 * 10**6
SIZES = random.Random(0).sample([int(0.1 * CARD_BYTES * 6 ** (step / 23)) for step in range(24)], 24)
#: Long enough for the job to outlast the start of more workers, however busy the machine.
HOLD_S = 2
