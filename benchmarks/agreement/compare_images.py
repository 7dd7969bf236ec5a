"""Check `rushlight predict` against `transformers` on a folder of photographs.

    python benchmarks/agreement/compare_images.py --model microsoft/resnet-50 --data photos/

The exit status is 1 if a label differs or a score is more than 0.03 off. A label may differ only
where `transformers` itself scores the two that close.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import torch
from PIL import Image, ImageOps

TOLERANCE = 0.03


def as_shown(path: Path) -> Image.Image:
    """Upright, and on white."""
    image = ImageOps.exif_transpose(Image.open(path)).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def main() -> None:
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", required=True, help="a Hugging Face folder or a hub id")
    parser.add_argument("--data", type=Path, required=True, help="a folder of images")
    parser.add_argument("--rushlight", default="rushlight", help="the command")
    parser.add_argument("--device", default="cpu", help="Rushlight's device")
    args = parser.parse_args()

    command = [args.rushlight, "predict", "--model", args.model, "--data", args.data]
    output = subprocess.check_output([*command, "--device", args.device], text=True)
    lines = [json.loads(line) for line in output.splitlines()]
    processor = AutoImageProcessor.from_pretrained(args.model)
    model = AutoModelForImageClassification.from_pretrained(args.model, dtype=torch.float32)
    names = model.config.id2label
    equal, failures, largest = 0, 0, 0.0
    for line in lines:
        with torch.no_grad():
            inputs = processor(as_shown(Path(line["path"])), return_tensors="pt")
            scores = model(**inputs).logits[0].softmax(0).tolist()
        best = max(scores)
        own = max(score for at, score in enumerate(scores) if names[at] == line["label"])
        equal += own == best
        largest = max(largest, abs(line["score"] - best))
        if max(best - own, abs(line["score"] - best)) > TOLERANCE:
            failures += 1
        if own != best or abs(line["score"] - best) > TOLERANCE:
            print(f"{line}, but transformers gives {names[scores.index(best)]!r} {best:.4f}")
    print(f"{equal} of {len(lines)} labels are equal, and scores differ by at most {largest:.4f}")
    sys.exit(failures > 0 or not lines)


if __name__ == "__main__":
    main()
