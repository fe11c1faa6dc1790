"""Short for `hollow_knight_atari.py --game Boxing`, with the same flags.

python benchmarks/hollow_knight_boxing.py --total-timesteps 100000 --eval-episodes 30
"""

import sys

from hollow_knight_atari import hk, main

if __name__ == "__main__":
    with hk.plain_errors():
        main(["--game", "Boxing", *sys.argv[1:]])
