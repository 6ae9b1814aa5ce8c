"""What a user would bring. Worker processes import this, so it does not import the loaders."""

import numpy as np

from dali_pipelines import DataError
from python_ops.workers.lock import Lock


def seconds(number):
    return 0.2 + number % 5 * 0.2


class Words:
    pad_id, bos_id, eos_id = 0, 1, 2

    def text_to_ids(self, text):
        return [2 + len(word) for word in text.split()]


# NumPy reads a header with ast, which threads cannot share in Python 3.11.5 to 3.11.7.
_ONE_PARSER = Lock()


class Files:
    """A user's data set, of NPY files."""

    def __init__(self, paths):
        self.paths = sorted(paths)
        self.numbers = [int(path.stem[-4:]) for path in self.paths]

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        number, path = self.numbers[index], self.paths[index]
        try:
            with _ONE_PARSER:
                signal = np.load(path)
        except ValueError:
            raise DataError(path, "", "is no NPY file") from None
        return {"signal": signal[: round(seconds(number) * len(signal))], "number": number}
