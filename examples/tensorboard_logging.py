"""Follow a run in TensorBoard.

pip install tensorboard
python examples/tensorboard_logging.py photos/ sketches/ logs/
tensorboard --logdir logs/
"""

import sys

from torch.utils.tensorboard import SummaryWriter

from vitda import Adapter, Callback


class TensorBoard(Callback):
    """Writes each loss and each review's scores as a curve."""

    def __init__(self, writer):
        self.writer = writer

    def on_step(self, losses):
        """Log the step's losses."""
        self._write("losses", losses)

    def on_review(self, review):
        """Log the review's scores."""
        self._write("reviews", review)

    def on_finish(self, history):
        """Log which weights were kept."""
        self.writer.add_text("selection", history.selection["reason"])

    def _write(self, group, row):
        step = row.pop("step")
        for name, value in row.items():
            self.writer.add_scalar(f"{group}/{name}", value, step)


if __name__ == "__main__":
    source, target, logs = sys.argv[1:]
    with SummaryWriter(logs) as writer:
        adapter = Adapter(callbacks=[TensorBoard(writer)]).fit(source, target)
    print(adapter.history.selection["reason"])
