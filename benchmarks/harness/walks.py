"""Random walks through real masks, by a "model" that wants to break the output."""

import re

import numpy as np
import torch

# The tokens that each strategy prefers, and those that it avoids.
STRATEGIES = {
    "whitespace": (r"^\s+$", r"[\]}]"),
    "backslashes": (r"\\|^u|\ufffd", r"[\]}]"),
    "never closing": (r",", r'["\]}]'),
    "always opening": (r'[\[{,]|^"$', r"[\]}]"),
    "repeating": (r'^[",:{\[01a]+$', r"[\]}]"),
    "short tokens": (r"^[ -~]$", r"$^"),
}


class Walker:
    def __init__(self, tokenizer, seed=0):
        texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
        self.eos = tokenizer.eos_token_id
        self.seed(seed)
        self._noise = self.random.gumbel(size=4 * len(texts)).astype(np.float32)
        self._scores = {}
        for strategy, patterns in STRATEGIES.items():
            liked, avoided = ([bool(re.search(p, text)) for text in texts] for p in patterns)
            self._scores[strategy] = 12 * np.float32(liked) - 6 * np.float32(avoided)

    def seed(self, seed):
        self.random = np.random.default_rng(seed)

    def walk(self, processor, strategy, budget):
        """The ids of one sampled output, with EOS if it came in time."""
        base, ids = self._scores[strategy], [0]
        while len(ids) <= budget and (len(ids) == 1 or ids[-1] != self.eos):
            start = self.random.integers(3 * len(base))
            scores = torch.from_numpy(base + self._noise[start : start + len(base)])
            ids.append(int(processor(torch.tensor([ids]), scores[None]).numpy().argmax()))
        return ids[1:]
