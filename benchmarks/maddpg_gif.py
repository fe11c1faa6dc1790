"""Shrink a run's policy.gif for the docs.

python maddpg_mpe.py --evaluate runs/NAME --capture-video
python benchmarks/maddpg_gif.py runs/NAME/policy.gif docs/images/maddpg_tag.gif
"""

import argparse

from PIL import Image, ImageSequence

SIZE, COLOURS = (300, 300), 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("target")
    args = parser.parse_args()
    with Image.open(args.source) as gif:
        frames = [frame.convert("RGB").resize(SIZE) for frame in ImageSequence.Iterator(gif)]
    palette = frames[0].quantize(COLOURS, Image.Quantize.MAXCOVERAGE)
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    first.save(args.target, save_all=True, append_images=rest, duration=100, loop=0, optimize=True)


if __name__ == "__main__":
    main()
