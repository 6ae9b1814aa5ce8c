"""Who takes part in each kind of case."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from benchmarks.gpu import ours, plain_dali, torch_peers
from benchmarks.gpu.cases import Case, Feed, Setup


@dataclass(frozen=True)
class Contender:
    name: str
    open: Callable[[Setup], Feed]
    unequal: str | None = None
    """How its work is less than that of the others."""
    omits: tuple[str, ...] = ()
    """The keys of the reference that it does not make."""
    may_hang: bool = False
    """DALI's video reader waits for a frame with no time limit."""
    only_bt601: bool = False
    """It ignores a file's colour tag, and is checked against the colours that follow from that."""

    def unequal_in(self, case: Case) -> str | None:
        if self.only_bt601 and case.bt709:
            return f"{self.unequal}, and has wrong colours, as it takes BT.709 for BT.601"
        return self.unequal


CONTENDERS = {
    "video": [
        Contender("ours, auto", partial(ours.video, decoder="auto"), may_hang=True),
        Contender("ours, pyav", partial(ours.video, decoder="pyav")),
        Contender("ours, dali_decoder", partial(ours.video, decoder="dali_decoder")),
        Contender("ours, dali_reader", partial(ours.video, decoder="dali_reader"), may_hang=True),
        Contender("PyAV DataLoader", torch_peers.video),
        Contender(
            "plain DALI",
            plain_dali.feed,
            unequal="gives frames only, without lengths or tokens",
            omits=("video_lens", "tokens", "token_lens"),
            may_hang=True,
            only_bt601=True,
        ),
    ],
    "duplex": [
        Contender("ours", ours.duplex),
        Contender("soundfile DataLoader", torch_peers.duplex),
        Contender(
            "plain DALI",
            plain_dali.feed,
            unequal="gives audio only, without token channels",
            omits=("source_tokens", "source_token_lens", "target_tokens", "target_token_lens"),
        ),
    ],
    "lidar": [
        Contender("ours", ours.lidar),
        Contender("NumPy DataLoader", torch_peers.lidar),
        Contender(
            "plain DALI",
            plain_dali.feed,
            unequal="reads uncompressed NPY copies, as DALI cannot read NPZ",
        ),
    ],
}
