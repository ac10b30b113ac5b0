"""One class for each method that can be trained."""

from .base import Trainee
from .block import BlockHead
from .draft_model import DraftModel
from .eagle3 import Eagle3Head
from .mtp import MtpHead

TRAINEES: dict[str, type[Trainee]] = {
    "eagle3": Eagle3Head,
    "dflash": BlockHead,
    "dspark": BlockHead,
    "mtp": MtpHead,
    "draft-model": DraftModel,
}
