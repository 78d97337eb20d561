"""Made-up data that can be learned, and its batches by length. It needs NumPy alone."""

import itertools

import numpy as np

BATCH, HELD_OUT, RATE = 32, 256, 0.005
EPOCHS = {"text": 3, "speech": 5, "translation": 4}
WORDS, TOPICS, SOUNDS, LETTERS, TOKENS = 5000, 8, 40, 29, 200


def text(random):
    """Tokens, among which a few name the topic."""
    tokens, topic = (
        random.integers(100, WORDS, int(np.clip(random.lognormal(4, 0.7), 8, 500))),
        random.integers(TOPICS),
    )
    tokens[random.integers(len(tokens), size=2)] = 1 + topic * 10 + random.integers(10, size=2)
    return (tokens.astype("int32"),), np.int32(topic)


def speech(random, sounds=np.random.default_rng(0).normal(size=(LETTERS, SOUNDS))):  # noqa: B008
    """100 to 800 noisy frames, in which each letter is held for a while and followed by a pause."""
    letters = random.integers(1, LETTERS, random.integers(9, 67))
    held = np.repeat(np.stack([letters, 0 * letters], 1).ravel(), random.integers(4, 9, 2 * len(letters)))
    return ((sounds[held] + random.normal(size=(len(held), SOUNDS))).astype("float32"),), letters.astype(
        "int32"
    )


def translation(random):
    """Other words for the same, in the same order, with the rare ones left out. 1 starts and 2 ends."""
    source = random.permutation(np.arange(3, TOKENS))[: random.integers(5, 40)].astype("int32")
    target = np.r_[1, TOKENS + 2 - source[source < TOKENS - 20], 2].astype("int32")
    return (source, target[:-1]), target[1:]


def draw(task: str, count: int | None = None):
    """Training and held-out records, each `(inputs, target)`."""
    random, count = (
        np.random.default_rng(0),
        count or {"text": 8000, "speech": 960, "translation": 8000}[task],
    )
    records = [globals()[task](random) for _ in range(count + HELD_OUT)]
    return records[:count], records[count:]


def bucketed(records):
    """Batches of similar lengths: the padded inputs, their lengths, and the padded targets."""
    records = sorted(records, key=lambda record: len(record[0][0]))
    for start in range(0, len(records), BATCH):
        inputs, targets = zip(*records[start : start + BATCH], strict=True)
        columns = list(zip(*inputs, strict=True))
        yield list(map(_padded, columns)), [np.array(list(map(len, c))) for c in columns], _padded(targets)


def _padded(rows):
    if not np.ndim(rows[0]):
        return np.array(rows)
    block = np.zeros((len(rows), max(map(len, rows)), *rows[0].shape[1:]), rows[0].dtype)
    for line, row in zip(block, rows, strict=True):
        line[: len(row)] = row
    return block


def accuracy(task: str, records, scores) -> float:
    """The share of right topics or tokens, or of utterances with no mistake."""
    pairs = [(np.argmax(own, -1), target) for own, (_, target) in zip(scores, records, strict=True)]
    if task == "speech":
        return float(np.mean([[k for k, _ in itertools.groupby(path) if k] == list(y) for path, y in pairs]))
    return float(np.mean(np.concatenate([np.ravel(found == target) for found, target in pairs])))
